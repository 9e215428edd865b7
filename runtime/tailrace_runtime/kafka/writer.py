"""Writes to any lane with acks=all. Each lane has its own outbox, so one that is stuck holds up no other.

A retry may repeat records; readers drop repeats by position.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Collection

from tailrace_runtime.kafka.chunks import Headers
from tailrace_runtime.kafka.cluster import STUCK_AFTER_S, Cluster
from tailrace_runtime.kafka.outbox import Outbox, PendingWrite
from tailrace_runtime.kafka.producer import KafkaProducer, Producer
from tailrace_runtime.kafka.topics import AnyTopic, Topic

log = logging.getLogger("tailrace.kafka")
# `wait_for_capacity` waits for a lane with more unsent bytes than this, unless the lane has stalled.
BUSY_BYTES = 512 << 10
STALLED_AFTER_S = 0.5


class Writer:
    """`run` must be running. One request is in flight per broker, so give large values their own writer."""

    def __init__(self, cluster: Cluster, producer: Producer | None = None) -> None:
        self._cluster, self._producer = cluster, producer or KafkaProducer(cluster.clients)
        self._outboxes: dict[tuple[AnyTopic, int], Outbox] = {}
        self._unstarted: asyncio.Queue[Outbox] = asyncio.Queue()
        # Bytes that Kafka has not acknowledged.
        self.backlog = 0

    def send(self, topic: AnyTopic, lane: int, value: bytes | None, key: bytes | None = None) -> None:
        """Queue a value, and retry until it is written."""
        self._add(topic, lane, PendingWrite(value, key))

    def add_to_frame(self, topic: AnyTopic, lane: int, json_list: bytes) -> None:
        """Add the items of a non-empty JSON list to the lane's next frame."""
        self._add(topic, lane, PendingWrite(json_list[1:-1], in_frame=True))

    def send_tracked(
        self, topic: AnyTopic, lane: int, value: bytes, key: bytes | None = None
    ) -> PendingWrite:
        """Queue a value, and return its pending write, whose `written` future the caller can await."""
        pending = PendingWrite(value, key, written=asyncio.get_running_loop().create_future())
        self._outbox(topic, lane).add(pending)
        return pending

    async def write(self, topic: AnyTopic, lane: int, value: bytes, key: bytes | None = None) -> int:
        """Return the value's first offset, or raise `Refused`. Cancelling the call withdraws the value."""
        written = self.send_tracked(topic, lane, value, key).written
        assert written is not None
        return await written

    async def write_whole(
        self, topic: AnyTopic, lane: int, value: bytes, key: bytes | None, headers: Headers
    ) -> None:
        """Write a value as one record. Raise `TooLarge` if it exceeds the topic's limit."""
        written: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._outbox(topic, lane).add(
            PendingWrite(value, key, written=written, headers=headers, stays_whole=True)
        )
        await written

    async def flush(self, *topics: Topic) -> None:
        """Wait for everything sent so far to these topics, or by default to all but the dead letters."""
        wanted = topics or [topic for topic in Topic if topic is not Topic.DEAD_LETTERS]
        await asyncio.gather(*(outbox.flushed() for outbox in self._busy(wanted)))

    async def wait_for_capacity(self) -> None:
        """Apply backpressure: wait while a lane is behind but progressing, and while the writer is full."""
        if self.backlog <= BUSY_BYTES and not self._is_over(self.backlog):
            return
        for outbox in self._busy(list(Topic)):
            if outbox.backlog > BUSY_BYTES and outbox.held_s < STALLED_AFTER_S:
                await asyncio.wait([outbox.flushed()], timeout=STALLED_AFTER_S)
        while self.why_full():
            await asyncio.sleep(0.05)

    def why_full(self) -> str | None:
        if not self._is_over(self.backlog):
            return None
        fullest = max(self._outboxes.values(), key=lambda outbox: outbox.backlog)
        return f"{fullest.why_held()}, and unsent records have reached --max-unsent-bytes"

    def why_stuck(self, topics: Collection[AnyTopic], after_s: float = STUCK_AFTER_S) -> str | None:
        return next((outbox.why_held() for outbox in self._busy(topics) if outbox.held_s > after_s), None)

    def is_clogged(self, topic: AnyTopic) -> bool:
        """Return whether a topic is stalled, with a backlog above its small share of `--max-unsent-bytes`."""
        stuck = sum(outbox.backlog for outbox in self._busy([topic]) if outbox.held_s > STALLED_AFTER_S)
        return self._is_over(stuck * 16)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as outboxes:
            while True:
                outboxes.create_task((await self._unstarted.get()).run())

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator["Writer"]:
        """Run for the length of a block, as a command does."""
        task = asyncio.create_task(self.run())
        try:
            yield self
        finally:
            task.cancel()

    def _is_over(self, size: int) -> bool:
        return size > self._cluster.settings.max_unsent_bytes

    def _busy(self, topics: Collection[AnyTopic]) -> list[Outbox]:
        return [outbox for outbox in self._outboxes.values() if outbox.backlog and outbox.topic in topics]

    def _add(self, topic: AnyTopic, lane: int, pending: PendingWrite) -> None:
        if topic is Topic.METRICS or 0 <= lane < self._cluster.partitions(topic):
            self._outbox(topic, lane).add(pending)
            return
        # Only a damaged record can name such a lane.
        log.error("Dropping a record for %s[%d], which has never existed", topic, lane)

    def _outbox(self, topic: AnyTopic, lane: int) -> Outbox:
        if (outbox := self._outboxes.get((topic, lane))) is None:
            outbox = Outbox(self._cluster, self._producer, topic, lane, self._count)
            self._outboxes[topic, lane] = outbox
            self._unstarted.put_nowait(outbox)
        return outbox

    def _count(self, change: int) -> None:
        self.backlog += change
