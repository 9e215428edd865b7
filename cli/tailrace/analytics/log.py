"""Reads topics for a command, which must give up where a service would go on trying."""

import asyncio
import contextlib
import logging
import sqlite3
from collections.abc import AsyncIterator, Awaitable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager
from typing import TypeVar

from tailrace_runtime.clock import CLOCK_SKEW_MS
from tailrace_runtime.errors import UserError
from tailrace_runtime.kafka.admin import open_cluster
from tailrace_runtime.kafka.chunks import WholeRecord
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.reader import Reader
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.settings import KafkaSettings

T = TypeVar("T")
# Only the services, and commands that create topics, have a use for these.
CREATION_OPTIONS = (
    *("lanes", "replication_factor", "max_unsent_bytes"),
    *("retention_hours", "metrics_retention_hours", "store_retention_hours"),
    *("retention_minutes", "metrics_retention_minutes", "store_retention_minutes"),
)


def connect(settings: KafkaSettings, topics: Iterable[Topic]) -> AbstractAsyncContextManager[Cluster]:
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    return open_cluster(settings, topics, create=False)


async def in_time(cluster: Cluster, call: Awaitable[T]) -> T:
    settings = cluster.settings
    try:
        return await asyncio.wait_for(call, settings.kafka_wait)
    except TimeoutError:
        raise UserError(f"Kafka at {settings.kafka} gave no answer for {settings.kafka_wait:g} s.") from None


async def scan(reader: Reader, cluster: Cluster, since_ms: float) -> AsyncIterator[list[WholeRecord]]:
    """From a little before a time to the partition's present end."""
    reader.seek(await in_time(cluster, reader.offset_at(since_ms - CLOCK_SKEW_MS)))
    batches = reader.until()
    while (messages := await in_time(cluster, anext(batches, None))) is not None:
        yield messages


@contextlib.contextmanager
def scratch() -> Iterator[sqlite3.Connection]:
    """A database in a file without a name, for what may not fit in memory."""
    with contextlib.closing(sqlite3.connect("")) as db:
        db.execute("PRAGMA journal_mode = OFF")
        try:
            yield db
        except sqlite3.OperationalError as error:
            raise UserError(f"Cannot use a temporary file ({error}); TMPDIR says where it goes.") from None
