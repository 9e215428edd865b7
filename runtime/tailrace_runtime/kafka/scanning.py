"""Reads topics for a command, which must time out where a service would keep retrying."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from typing import TypeVar

from tailrace_runtime.clock import CLOCK_SKEW_MS
from tailrace_runtime.errors import UserError
from tailrace_runtime.kafka.chunks import WholeRecord
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.reader import Reader

T = TypeVar("T")


async def with_kafka_timeout(cluster: Cluster, call: Awaitable[T]) -> T:
    settings = cluster.settings
    try:
        return await asyncio.wait_for(call, settings.kafka_wait)
    except TimeoutError:
        raise UserError(f"Kafka at {settings.kafka} gave no answer for {settings.kafka_wait:g} s.") from None


async def scan(reader: Reader, cluster: Cluster, since_ms: float) -> AsyncIterator[list[WholeRecord]]:
    """Yield batches of values from shortly before `since_ms` to the partition's current end."""
    reader.seek(await with_kafka_timeout(cluster, reader.offset_at(since_ms - CLOCK_SKEW_MS)))
    batches = reader.until()
    while (messages := await with_kafka_timeout(cluster, anext(batches, None))) is not None:
        yield messages
