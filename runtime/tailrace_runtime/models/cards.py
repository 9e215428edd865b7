"""Model cards and guards' rules on the `models` topic, each under the hash of its content."""

import asyncio
import contextlib
import logging
from typing import TypeVar

from tailrace_runtime.clock import CLOCK_SKEW_MS, now_ms
from tailrace_runtime.encoding.records import BadRecord, decode, encode, validate
from tailrace_runtime.errors import UserError
from tailrace_runtime.kafka.bookmarks import CHECK_INTERVAL_S
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.reader import Reader, Stamp
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.kafka.writer import Writer
from tailrace_schemas.records.guards import GuardRules
from tailrace_schemas.records.model_card import ModelCard

log = logging.getLogger("tailrace.kafka")
Card = TypeVar("Card", ModelCard, GuardRules)


async def publish_card(writer: Writer, card: ModelCard | GuardRules) -> str:
    content_hash = card.content_hash()
    await writer.write(Topic.MODELS, 0, encode(card), content_hash.encode())
    return content_hash


class PublishedCard:
    """A card, which is published again whenever Kafka has lost it.

    An engine's ACLs allow no reads of the topic, only queries for its end offset and for the first record
    since a time. Compaction only increases those offsets, so any other change means a new log.
    """

    def __init__(self, cluster: Cluster, writer: Writer, card: ModelCard | GuardRules) -> None:
        self._writer, self._card = writer, card
        self._reader = Reader(cluster, Topic.MODELS, 0)
        self._since_ms, self._end = 0.0, 0
        self._first: Stamp | None = None

    async def publish(self) -> str:
        self._since_ms = now_ms() - CLOCK_SKEW_MS
        model_hash = await publish_card(self._writer, self._card)
        self._end, self._first = await self._query_offsets()
        return model_hash

    async def keep(self) -> None:
        while True:
            await asyncio.sleep(CHECK_INTERVAL_S)
            try:
                if await self._is_lost():
                    log.warning("Kafka has lost the models topic; publishing to it again")
                    await self.publish()
            except UserError as error:
                log.warning("%s", error)

    async def _is_lost(self) -> bool:
        end, first = await self._query_offsets()
        if first and self._first and first.offset > self._first.offset:
            self._first = first
        return end < self._end or first != self._first

    async def _query_offsets(self) -> tuple[int, Stamp | None]:
        return await self._reader.end_offset(), await self._reader.first_since(self._since_ms)


async def fetch_card(cluster: Cluster, content_hash: str, kind: type[Card]) -> Card | None:
    async for messages in Reader(cluster, Topic.MODELS, 0).until():
        for message in messages:
            if message.key == content_hash.encode():
                with contextlib.suppress(BadRecord):
                    return validate(kind, await asyncio.to_thread(decode, message.value))
    return None
