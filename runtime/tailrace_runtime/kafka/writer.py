"""Writes with acks=all, in order, and tries until Kafka has acknowledged.

Nothing waits on a timer. Whatever piles up while one round is in flight goes into the next, so under load
frames grow, not queues. A retry may repeat records; readers drop repeats by position.
"""

import asyncio
import logging
from collections import deque
from dataclasses import dataclass
from typing import TypeAlias

from aiokafka.record.default_records import DefaultRecordBatchBuilder

from tailrace_runtime.kafka import wire
from tailrace_runtime.kafka.chunks import CHUNK_BYTES, Headers, split
from tailrace_runtime.kafka.cluster import TRANSIENT, Address, Cluster, Link, check
from tailrace_runtime.kafka.connection import Connection
from tailrace_runtime.kafka.topics import Topic
from tailrace_schemas.base import VERSION

log = logging.getLogger("tailrace.kafka")
Partition: TypeAlias = tuple[Topic, int]
BATCH_BYTES = 1_000_000
BACKLOG_BYTES = 512 << 10
_FRAME_START = {
    Topic.TOKENS: b'{"v":%d,"entries":[' % VERSION,
    Topic.CLEAN: b'{"v":%d,"events":[' % VERSION,
}


@dataclass(slots=True)
class _Record:
    key: bytes | None
    value: bytes
    headers: Headers
    offset: int = -1


class Writer:
    """`run` must be running. Within a round, `results` is acknowledged before any other topic is sent."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._link = Link(cluster)
        self._records: dict[Partition, deque[_Record]] = {}
        self._frames: dict[Partition, list[bytes]] = {}
        self._waiters: list[asyncio.Future[None]] = []
        self._work = asyncio.Event()
        self._topics = {name: topic for topic, name in cluster.names.items()}
        # Bytes that wait for the next round.
        self.backlog = 0

    def send(self, topic: Topic, lane: int, value: bytes, key: bytes | None = None) -> None:
        self._queue(topic, lane, value, key)

    def add_to_frame(self, topic: Topic, lane: int, json_list: bytes) -> None:
        """Adds the items of a non-empty JSON list to the lane's next frame."""
        self._frames.setdefault((topic, lane), []).append(json_list[1:-1])
        self.backlog += len(json_list)
        self._work.set()

    async def write(self, topic: Topic, lane: int, value: bytes, key: bytes | None = None) -> int:
        """Sends, and returns the offset at which the value begins."""
        first = self._queue(topic, lane, value, key)
        await self.flush()
        return first.offset

    async def flush(self) -> None:
        """Waits until everything so far is acknowledged."""
        self._waiters.append(waiter := asyncio.get_running_loop().create_future())
        self._work.set()
        await waiter

    async def room(self) -> None:
        if self.backlog > BACKLOG_BYTES:
            await self.flush()

    async def run(self) -> None:
        with self._link:
            while True:
                await self._work.wait()
                self._close_frames()
                self._work.clear()
                records, waiters = self._records, self._waiters
                self._records, self._waiters, self.backlog = {}, [], 0
                if results := [partition for partition in records if partition[0] is Topic.RESULTS]:
                    await self._deliver({partition: records.pop(partition) for partition in results})
                await self._deliver(records)
                for waiter in waiters:
                    if not waiter.done():
                        waiter.set_result(None)

    def _queue(self, topic: Topic, lane: int, value: bytes, key: bytes | None) -> _Record:
        records = [_Record(*part) for part in split(key, value)]
        self._records.setdefault((topic, lane), deque()).extend(records)
        self.backlog += len(value)
        self._work.set()
        return records[0]

    def _close_frames(self) -> None:
        for (topic, lane), pieces in self._frames.items():
            frames: list[list[bytes]] = [[]]
            size = 0
            for piece in pieces:
                if size and size + len(piece) > CHUNK_BYTES - 100:
                    frames.append([])
                    size = 0
                frames[-1].append(piece)
                size += len(piece) + 1
            for frame in frames:
                self._queue(topic, lane, b"%s%s]}" % (_FRAME_START[topic], b",".join(frame)), None)
        self._frames.clear()

    async def _deliver(self, pending: dict[Partition, deque[_Record]]) -> None:
        failures = 0
        while pending:
            problems: list[BaseException] = []
            by_leader: dict[Address, list[Partition]] = {}
            for partition in list(pending):
                try:
                    by_leader.setdefault(self._cluster.leader(*partition), []).append(partition)
                except TRANSIENT as error:
                    problems.append(error)
                    # Only a damaged record can name a lane that does not exist. It must not block the rest.
                    if failures > 2 and not 0 <= partition[1] < self._cluster.partitions(partition[0]):
                        log.error("Dropping records for %s[%d], which does not exist", *partition)
                        del pending[partition]
            sends = [self._produce(*target, pending, problems) for target in by_leader.items()]
            await (sends[0] if len(sends) == 1 else asyncio.gather(*sends))
            if problems:
                failures += 1
                await self._cluster.recover(problems[0], failures)

    async def _produce(
        self,
        address: Address,
        partitions: list[Partition],
        pending: dict[Partition, deque[_Record]],
        problems: list[BaseException],
    ) -> None:
        """Sends a batch of each partition, and takes what is acknowledged out of `pending`."""
        counts: dict[Partition, int] = {}
        batches: dict[str, list[tuple[int, bytes]]] = {}
        for topic, lane in partitions:
            batch, counts[topic, lane] = _batch(pending[topic, lane])
            batches.setdefault(self._cluster.names[topic], []).append((lane, batch))
        try:
            answer = await self._link.call(
                address, Connection.exchange, wire.PRODUCE, wire.produce_request(batches)
            )
        except TRANSIENT as error:
            problems.append(error)
            return
        for name, lane, error_code, offset in wire.produced(answer):
            try:
                check(error_code, name)
            except TRANSIENT as error:
                problems.append(error)
                continue
            partition = (self._topics[name], lane)
            queue = pending[partition]
            for index in range(counts[partition]):
                queue.popleft().offset = offset + index
            if not queue:
                del pending[partition]


def _batch(records: deque[_Record]) -> tuple[bytes, int]:
    builder = DefaultRecordBatchBuilder(2, 0, 0, -1, -1, -1, BATCH_BYTES)
    count = 0
    for record in records:
        if builder.append(count, None, record.key, record.value, record.headers) is None:
            break
        count += 1
    return bytes(builder.build()), count
