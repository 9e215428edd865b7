"""Writes the records that hide streams, end them, and stop queued work. All of them are idempotent."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from tailrace_gateway.erasing.streams import REASON, FoundStream
from tailrace_runtime.clock import now_ms
from tailrace_runtime.encoding.records import encode
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.scanning import with_kafka_timeout
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.kafka.writer import Writer
from tailrace_schemas.base import VERSION
from tailrace_schemas.records.ids import stream_address
from tailrace_schemas.records.queue import ENTRIES, QueueEntry
from tailrace_schemas.records.results import Deleted, result_key
from tailrace_schemas.records.tokens import Cancelled

AT_ONCE = 2000
_DELETED = encode(Deleted())


class _Mark(NamedTuple):
    topic: Topic
    lane: int
    value: bytes
    key: bytes | None


class Marks:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._writer = cluster, Writer(cluster)

    @contextlib.asynccontextmanager
    async def writing(self) -> AsyncIterator[None]:
        task = asyncio.create_task(self._writer.run())
        try:
            yield
        finally:
            task.cancel()

    async def stop_batch(self, lane: int, entry: QueueEntry) -> None:
        erased = entry.model_copy(update={"cancelled": True, "erased": True})
        await self._write([_Mark(Topic.QUEUE, lane, encode(erased), f"{ENTRIES}{entry.id}".encode())])

    async def hide(self, ids: Iterable[str]) -> None:
        await self._write(mark for stream_id in ids for mark in _deletions(stream_id))

    async def end(self, streams: Iterable[FoundStream]) -> None:
        """Cancel the streams. Hide them first, or a dispatcher would start a cancelled line again."""
        await self._write(mark for stream in streams for mark in _endings(stream))

    async def withdraw(self, streams: Iterable[FoundStream]) -> None:
        """Remove the streams' queue entries, so that they stop counting as waiting. They would never run."""
        for stream in streams:
            if stream.queue_lane is not None:
                self._writer.send(Topic.QUEUE, stream.queue_lane, None, f"{ENTRIES}{stream.id}".encode())
                await with_kafka_timeout(self._cluster, self._writer.wait_for_capacity())
        await with_kafka_timeout(self._cluster, self._writer.flush())

    async def _write(self, marks: Iterable[_Mark]) -> None:
        """Write the marks, skipping lanes that do not exist, which a mistyped id may name."""
        cluster = self._cluster
        writable = (mark for mark in marks if mark.lane < cluster.partitions(mark.topic))
        while chunk := list(islice(writable, AT_ONCE)):
            await with_kafka_timeout(cluster, asyncio.gather(*(self._writer.write(*mark) for mark in chunk)))


def _deletions(stream_id: str) -> Iterator[_Mark]:
    if address := stream_address(stream_id):
        yield _Mark(Topic.DELETIONS, 0, _DELETED, stream_id.encode())
        yield _Mark(Topic.RESULTS, address.clean_lane, _DELETED, result_key(stream_id, "deleted"))


def _endings(stream: FoundStream) -> Iterator[_Mark]:
    if stream.may_run and (address := stream_address(stream.id)):
        entries = filter(None, [stream.never_run, encode(Cancelled(t=now_ms(), id=stream.id, reason=REASON))])
        frame = b'{"v":%d,"entries":[%b]}' % (VERSION, b",".join(entries))
        yield _Mark(Topic.TOKENS, address.tokens_lane, frame, None)
