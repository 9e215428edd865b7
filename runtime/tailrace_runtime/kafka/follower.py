"""Follows one lane as it grows, in no consumer group, through outages and the loss of its log."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncGenerator, Callable
from typing import Any

from aiokafka import TopicPartition, errors

from tailrace_runtime.clock import now_ms
from tailrace_runtime.errors import UserError
from tailrace_runtime.kafka.bookmarks import CHECK_INTERVAL_S, LossCheck, bookmark
from tailrace_runtime.kafka.chunks import Assembler, RawRecord, WholeRecord
from tailrace_runtime.kafka.clients import REQUEST_TIMEOUT_S, TRANSIENT, pause_at
from tailrace_runtime.kafka.cluster import STUCK_AFTER_S, Cluster, describe
from tailrace_runtime.kafka.reader import FETCH_BYTES, UNREADABLE, Reader, as_records
from tailrace_runtime.kafka.topics import AnyTopic

log = logging.getLogger("tailrace.kafka")
LONG_POLL_MS = 2000
POLL_MS = 1000


class Follower:
    """Reads a lane with its own consumer, because a long poll blocks other requests on its connection."""

    def __init__(self, cluster: Cluster, topic: AnyTopic, lane: int, *, committed_only: bool = False) -> None:
        """`committed_only` is for a topic that others write, perhaps in transactions."""
        self._isolation = "read_committed" if committed_only else "read_uncommitted"
        self.topic, self.lane = topic, lane
        self.offset = 0
        # This is called when Kafka has lost records of the lane, whether or not they had been read.
        self.on_loss: Callable[[], None] = lambda: None
        self._cluster, self._partition = cluster, TopicPartition(cluster.names[topic], lane)
        self._check = LossCheck(cluster, topic, lane)
        self._watching: asyncio.Task[None] | None = None
        self._assembler = Assembler()
        self._consumer: Any = None
        self._last: RawRecord | None = None
        self._began_ms = now_ms()
        # If the log was lost, the time up to which it had been read.
        self._lost_after_ms: float | None = None
        self._answered_at = self._connected_at = time.monotonic()
        self._answer_stamp: int | None = None
        self._error: BaseException | None = None
        self._failures = 0

    @property
    def lag(self) -> int:
        end = self._consumer.highwater(self._partition) if self._consumer else None
        return max((end or 0) - self.offset, 0)

    def why_stuck(self) -> str | None:
        if time.monotonic() - self._answered_at < STUCK_AFTER_S:
            return None
        cause = describe(self._error) if self._error else "no answer"
        return self._cluster.problem(self.topic, self.lane) or f"cannot read {self._partition.topic}: {cause}"

    async def seek(self, offset: int | None = None) -> None:
        """Set the start offset, by default to the lane's current end. Call this before `fetched`."""
        reader = Reader(self._cluster, self.topic, self.lane)
        self.offset = await reader.end_offset() if offset is None else offset
        self._last = await reader.record_at(self.offset - 1) if self.offset else None
        self._answered_at = time.monotonic()

    async def fetched(self) -> AsyncGenerator[list[WholeRecord], None]:
        """Yield whole values in batches as they arrive. After a log loss, a few values may be repeated."""
        async with contextlib.aclosing(self.fetched_records()) as fetched:
            async for records in fetched:
                if messages := self._assembler.add_all(records):
                    yield messages

    async def fetched_records(self) -> AsyncGenerator[list[RawRecord], None]:
        """Yield batches like `fetched`, but do not join the parts of large values."""
        try:
            while True:
                self._watching = self._watching or asyncio.create_task(self._watch())
                if self._watching.done():
                    self._watching.result()
                if records := await self._next_records():
                    yield records
        finally:
            self._stop_watching()
            self._disconnect()

    async def _next_records(self) -> list[RawRecord]:
        try:
            if self._lost_after_ms is not None:
                await self._resume_after_loss(self._lost_after_ms)
            records = await self._poll()
        except errors.OffsetOutOfRangeError:
            self._lost_after_ms = self._last.timestamp if self._last else self._began_ms
            return []
        except (*TRANSIENT, UserError) as error:
            self._error, self._failures = error, self._failures + 1
            self._disconnect()
            await self._cluster.back_off(self.topic, error, self._failures)
            return []
        if records:
            self.offset = records[-1].offset + 1
            self._last = self._last if records[-1].damaged else records[-1]
            self._check.note(records[0])
            self._note_answer()
        return records

    async def _poll(self) -> list[RawRecord]:
        if self._consumer is None:
            await self._connect()
        try:
            fetched = await self._consumer.getmany(timeout_ms=POLL_MS)
        except UNREADABLE:
            self._disconnect()
            reader = Reader(self._cluster, self.topic, self.lane)
            reader.seek(self.offset)
            return await reader.fetch_records()
        if fetched:
            return as_records(fetched[self._partition])
        # The consumer passes over a transaction's marker and its aborted records, and returns none of them.
        self.offset = await self._consumer.position(self._partition)
        self._check_for_silence()
        return []

    def _check_for_silence(self) -> None:
        """Detect failed fetches. aiokafka does not report them, and never bootstraps from `--kafka` again."""
        stamp = self._consumer.last_poll_timestamp(self._partition)
        if stamp and stamp != self._answer_stamp:
            self._answer_stamp = stamp
            self._note_answer()
        elif self._cluster.problem(self.topic, self.lane):
            self._disconnect()
        elif time.monotonic() - max(self._answered_at, self._connected_at) > REQUEST_TIMEOUT_S:
            raise errors.RequestTimedOutError

    def _note_answer(self) -> None:
        self._answered_at, self._error, self._failures = time.monotonic(), None, 0

    async def _connect(self) -> None:
        await self._cluster.until_usable(self.topic, self.lane)
        consumer = await self._cluster.clients.consumer(
            wait_ms=LONG_POLL_MS, fetch_bytes=FETCH_BYTES, isolation=self._isolation
        )
        pause_at(consumer, self._partition, self.offset)
        consumer.resume(self._partition)
        self._consumer, self._connected_at = consumer, time.monotonic()

    def _disconnect(self) -> None:
        self._cluster.clients.retire(self._consumer)
        self._consumer = None

    async def _resume_after_loss(self, read_until_ms: float) -> None:
        self._stop_watching()
        self._disconnect()
        self.offset = await self._check.offset_after_loss(read_until_ms)
        self._assembler, self._last, self._began_ms = Assembler(), None, read_until_ms
        self._lost_after_ms = None
        log.warning("Kafka has lost records of %s[%d]; going on at offset %d", *self._partition, self.offset)
        self.on_loss()

    async def _watch(self) -> None:
        """Detect a lost log that grew past this reader's offset again before the next fetch."""
        while True:
            # The fetch loop reports an ACL refusal itself.
            with contextlib.suppress(UserError):
                if lost := await self._check.find_loss(bookmark(self._last)):
                    self._lost_after_ms = lost.timestamp
                    return
            await asyncio.sleep(CHECK_INTERVAL_S)

    def _stop_watching(self) -> None:
        if self._watching:
            self._watching.cancel()
            self._watching = None
