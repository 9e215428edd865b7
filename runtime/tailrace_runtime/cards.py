"""Model cards on the `models` topic."""

import asyncio
import contextlib

from tailrace_runtime.codec import BadRecord, decode, encode, validate
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.reader import Reader
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.kafka.writer import Writer
from tailrace_schemas.model_card import ModelCard


async def publish_card(writer: Writer, card: ModelCard) -> str:
    model_hash = card.content_hash()
    await writer.write(Topic.MODELS, 0, encode(card), model_hash.encode())
    return model_hash


async def fetch_card(cluster: Cluster, model_hash: str) -> ModelCard | None:
    with Reader(cluster, Topic.MODELS, 0) as reader:
        async for messages in reader.until():
            for message in messages:
                if message.key == model_hash.encode():
                    with contextlib.suppress(BadRecord):
                        return validate(ModelCard, await asyncio.to_thread(decode, message.value))
    return None
