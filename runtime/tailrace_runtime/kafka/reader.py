"""Reads one partition, in no consumer group."""

import logging
from collections.abc import AsyncIterator

from aiokafka import errors
from aiokafka.protocol.offset import OffsetRequest
from aiokafka.record.memory_records import MemoryRecords

from tailrace_runtime.kafka import wire
from tailrace_runtime.kafka.chunks import Assembler, Message
from tailrace_runtime.kafka.cluster import TRANSIENT, Cluster, Link, check
from tailrace_runtime.kafka.connection import Connection
from tailrace_runtime.kafka.topics import Topic

log = logging.getLogger("tailrace.kafka")
LONG_POLL_MS = 5000
FETCH_BYTES = 1 << 20
_LATEST, _EARLIEST = -1, -2


class Reader:
    """Every call retries until Kafka answers, so bound it with a timeout where that matters."""

    def __init__(self, cluster: Cluster, topic: Topic, lane: int, offset: int = 0) -> None:
        self.topic, self.lane = topic, lane
        self.offset = offset
        # The partition's end, as of the last fetch.
        self.end = offset
        self._cluster, self._name = cluster, cluster.names[topic]
        self._link = Link(cluster)
        self._assembler = Assembler()

    def __enter__(self) -> "Reader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._link.close()

    @property
    def lag(self) -> int:
        return max(self.end - self.offset, 0)

    @property
    def safe_offset(self) -> int:
        """Where a new reader must start to miss no value that this one has not returned."""
        oldest = self._assembler.oldest
        return self.offset if oldest is None else oldest

    def seek(self, offset: int) -> None:
        self.offset, self._assembler = offset, Assembler()

    async def start_offset(self) -> int:
        return await self._list_offset(_EARLIEST)

    async def end_offset(self) -> int:
        return await self._list_offset(_LATEST)

    async def offset_at(self, timestamp_ms: float) -> int:
        """Of the first record written at or after that time, or the end."""
        end = await self.end_offset()
        offset = await self._list_offset(max(int(timestamp_ms), 0))
        return end if offset < 0 else offset

    async def fetch(self, wait_ms: int = LONG_POLL_MS, max_bytes: int = FETCH_BYTES) -> list[Message]:
        """The next values; none if none came in time."""
        request = wire.fetch_request(self._name, self.lane, self.offset, wait_ms, max_bytes)
        failures = 0
        while True:
            try:
                leader = self._cluster.leader(self.topic, self.lane)
                answer = await self._link.call(leader, Connection.exchange, wire.FETCH, request)
                error_code, end, batches = wire.fetched(answer)
                check(error_code, self._name)
                if end < 0:
                    raise errors.KafkaError(f"a quota holds back reads of {self._name}")
                self.end = end
                return self._unpack(batches) if batches else []
            except errors.OffsetOutOfRangeError:
                await self._return_to_range()
                return []
            except TRANSIENT as error:
                failures += 1
                await self._cluster.recover(error, failures)

    async def until(self, end: int | None = None) -> AsyncIterator[list[Message]]:
        """Batches up to at least an offset; by default, the partition's present end."""
        if end is None:
            end = await self.end_offset()
        while self.offset < end:
            before = self.offset
            yield await self.fetch(wait_ms=0)
            if self.offset <= before:
                return

    async def read_at(self, offset: int) -> Message | None:
        """The value that begins at an offset, or None if retention has removed it."""
        self.seek(offset)
        max_bytes = 1
        while self.safe_offset == offset:
            before = self.offset
            for message in await self.fetch(wait_ms=0, max_bytes=max_bytes):
                if message.first == offset:
                    return message
            if self.offset == before:
                break
            max_bytes = FETCH_BYTES
        return None

    def _unpack(self, data: bytes) -> list[Message]:
        messages = []
        batches = MemoryRecords(data)
        while batches.has_next():
            batch = batches.next_batch()
            try:
                for record in () if batch.is_control_batch else batch:
                    if (offset := record.offset) >= self.offset:
                        part = Message(
                            record.key or b"", record.value or b"", offset, offset, record.timestamp
                        )
                        if message := self._assembler.add(part, record.headers):
                            messages.append(message)
            except (errors.UnsupportedCodecError, errors.CorruptRecordException) as error:
                # Another producer's. As an empty value it goes to the dead letters, and blocks nothing.
                log.warning(
                    "Cannot unpack %s[%d] at offset %d: %r", self._name, self.lane, batch.base_offset, error
                )
                messages.append(Message(b"", b"", batch.base_offset, batch.base_offset, batch.max_timestamp))
            self.offset = max(self.offset, batch.next_offset)
        return messages

    async def _return_to_range(self) -> None:
        start = await self.start_offset()
        offset = start if self.offset < start else min(self.offset, await self.end_offset())
        if self.offset:
            log.warning("%s[%d] has no offset %d; going on at %d", self._name, self.lane, self.offset, offset)
        self.seek(offset)

    async def _list_offset(self, timestamp: int) -> int:
        request = OffsetRequest(-1, 0, [(self._name, [(self.lane, timestamp)])])
        failures = 0
        while True:
            try:
                leader = self._cluster.leader(self.topic, self.lane)
                answer = await self._link.call(leader, Connection.send, request)
                _, error_code, _, offset = answer.topics[0][1][0][:4]
                check(error_code, self._name)
                return int(offset)
            except TRANSIENT as error:
                failures += 1
                await self._cluster.recover(error, failures)
