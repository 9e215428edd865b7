"""Reads a lane's existing records from any offset. To wait for new records, use a `Follower`."""

import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, NamedTuple, TypeVar

from aiokafka import TopicPartition, errors

from tailrace_runtime.errors import UserError
from tailrace_runtime.kafka.chunks import Assembler, RawRecord, WholeRecord
from tailrace_runtime.kafka.clients import REQUEST_TIMEOUT_S, TRANSIENT
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.topics import AnyTopic

log = logging.getLogger("tailrace.kafka")
T = TypeVar("T")
FETCH_BYTES = 1 << 20
# This is the fetch size for single records. Kafka still sends a larger record whole.
SMALL_FETCH_BYTES = 64 << 10
POLL_MS = 100
# aiokafka raises these for a batch that it cannot unpack, and again whenever it is asked for that batch.
# The last is for a header whose name is not UTF-8, which a broker accepts.
UNREADABLE = (
    errors.CorruptRecordException,
    errors.UnsupportedCodecError,
    errors.RecordTooLargeError,
    UnicodeDecodeError,
)


class Stamp(NamedTuple):
    offset: int
    timestamp: int


def as_records(fetched: list[Any]) -> list[RawRecord]:
    return [
        RawRecord(one.key or b"", one.value or b"", one.offset, one.timestamp, one.headers) for one in fetched
    ]


class Reader:
    """Reads one lane. Every call retries until Kafka answers, so add a timeout where that matters."""

    def __init__(self, cluster: Cluster, topic: AnyTopic, lane: int, fetch_bytes: int = FETCH_BYTES) -> None:
        self.topic, self.lane = topic, lane
        self.offset = 0
        # The lane's end, as of the last answer.
        self.end = 0
        # The last fetch stopped at an unreadable batch, or returned the placeholder for that batch.
        self.met_damage = False
        self._cluster, self._fetch_bytes = cluster, fetch_bytes
        self._partition = TopicPartition(cluster.names[topic], lane)
        self._assembler = Assembler()

    @property
    def lag(self) -> int:
        return max(self.end - self.offset, 0)

    def seek(self, offset: int) -> None:
        self.offset, self._assembler = offset, Assembler()

    async def start_offset(self) -> int:
        offsets = await self._retry(lambda consumer: consumer.beginning_offsets([self._partition]))
        return int(offsets[self._partition])

    async def end_offset(self) -> int:
        """Return the end offset, which is never stale: a new leader answers only once it has caught up."""
        offsets = await self._retry(lambda consumer: consumer.end_offsets([self._partition]))
        self.end = int(offsets[self._partition])
        return self.end

    async def ends_of_topic(self) -> list[int]:
        """Return the end offset of every lane of this reader's topic, in one request."""
        lanes = range(self._cluster.partitions(self.topic))
        partitions = [TopicPartition(self._partition.topic, lane) for lane in lanes]
        offsets = await self._retry(lambda consumer: consumer.end_offsets(partitions))
        return [int(offsets[partition]) for partition in partitions]

    async def first_since(self, timestamp_ms: float) -> Stamp | None:
        """Return the offset and timestamp of the first record written at or after a time, or None."""
        wanted = {self._partition: max(int(timestamp_ms), 0)}
        found = (await self._retry(lambda consumer: consumer.offsets_for_times(wanted)))[self._partition]
        return Stamp(found.offset, found.timestamp) if found else None

    async def offset_at(self, timestamp_ms: float) -> int:
        """Return the offset of the first record written at or after a time, or else the end offset."""
        end = await self.end_offset()
        found = await self.first_since(timestamp_ms)
        return found.offset if found else end

    async def fetch(self) -> list[WholeRecord]:
        """Fetch the next records, and return the values that they complete."""
        if not self.lag and await self.end_offset() <= self.offset:
            return []
        records = await self.fetch_records()
        return self._assembler.add_all(records)

    async def fetch_records(self) -> list[RawRecord]:
        """Return the next records. The list is empty only at or beyond the lane's end."""
        while True:
            try:
                if records := await self._retry(self._poll):
                    return records
            except errors.OffsetOutOfRangeError:
                # Skip ahead if retention has removed the offset.
                if self.offset < (start := await self.start_offset()):
                    self.seek(start)
            # A new leader may hold back records that it has, so an empty answer is not yet the end.
            if await self.end_offset() <= self.offset:
                return []

    async def until(self, end: int | None = None) -> AsyncIterator[list[WholeRecord]]:
        """Yield batches of values up to at least `end`, which defaults to the lane's current end."""
        if end is None:
            end = await self.end_offset()
        while self.offset < end and (records := await self.fetch_records()):
            yield self._assembler.add_all(records)

    async def record_at(self, offset: int) -> RawRecord | None:
        self.seek(offset)
        records = await self.fetch_records()
        return records[0] if records and records[0].offset == offset else None

    async def read_at(self, offset: int) -> WholeRecord | None:
        """Return the value that begins at an offset, or None if the lane does not have it."""
        self.seek(offset)
        while records := await self.fetch_records():
            for message in self._assembler.add_all(records):
                if message.first == offset:
                    return message
            if self._assembler.oldest != offset:
                break
        return None

    async def _retry(self, call: Callable[[Any], Awaitable[T]]) -> T:
        cluster, failures = self._cluster, 0
        while True:
            await cluster.until_usable(self.topic, self.lane)
            try:
                async with cluster.pool.borrow(self._partition, self.offset, self._fetch_bytes) as consumer:
                    return await call(consumer)
            except errors.OffsetOutOfRangeError:
                raise
            except errors.TopicAuthorizationFailedError:
                raise UserError(
                    f"The ACLs do not allow reading {self._partition.topic}; "
                    "`tailrace topics` prints what is needed."
                ) from None
            except TRANSIENT as error:
                failures += 1
                await cluster.back_off(self.topic, error, failures)

    async def _poll(self, consumer: Any) -> list[RawRecord]:
        consumer.resume(self._partition)
        self.met_damage = False
        try:
            records = await self._one_answer(consumer)
            offset = await consumer.position(self._partition)
        except UNREADABLE:
            self.met_damage = True
            records = await self._up_to_damage(consumer)
            offset = records[-1].offset + 1 if records else self.offset
        self.offset, self.end = offset, consumer.highwater(self._partition) or self.end
        return records

    async def _one_answer(self, consumer: Any, most: int | None = None) -> list[RawRecord]:
        """Wait for one fetch response. An empty `getmany` may only mean that no response has come yet."""
        give_up_at = time.monotonic() + REQUEST_TIMEOUT_S
        last_poll_at = consumer.last_poll_timestamp(self._partition)
        while time.monotonic() < give_up_at and not self._cluster.problem(self.topic, self.lane):
            fetched = await consumer.getmany(timeout_ms=POLL_MS, max_records=most)
            if fetched or consumer.last_poll_timestamp(self._partition) != last_poll_at:
                return as_records(fetched.get(self._partition, []))
        raise errors.RequestTimedOutError

    async def _up_to_damage(self, consumer: Any) -> list[RawRecord]:
        """Return the records before the damage. Fetch again, since it may have happened in transit."""
        records: list[RawRecord] = []
        consumer.seek(self._partition, self.offset)
        try:
            records += await self._one_answer(consumer, most=1)
            while fetched := await consumer.getmany(max_records=1):
                records += as_records(fetched[self._partition])
        except UNREADABLE as error:
            if not records:
                log.warning("%s[%d] is damaged at offset %d: %r", *self._partition, self.offset, error)
                # An empty placeholder is sent to the dead letters, so the damage blocks nothing.
                return [RawRecord(b"", b"", self.offset, 0, damaged=True)]
        return records
