"""Reads stored streams from the `results` topic, near the time that a stream's id contains."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeAlias
from weakref import WeakValueDictionary

from tailrace_gateway.offload import offload
from tailrace_gateway.streams.results.deletions import Deletions
from tailrace_gateway.streams.results.index import LaneIndex, record_cache
from tailrace_gateway.streams.results.stored import INFLATION, StoredStream, from_start, with_result
from tailrace_runtime.clock import CLOCK_SKEW_MS, now_ms
from tailrace_runtime.encoding.records import BadRecord, encode
from tailrace_runtime.kafka.chunks import WholeRecord
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.dead_letters import send_to_dead_letters
from tailrace_runtime.kafka.topics import HOUR_MS, Topic
from tailrace_runtime.kafka.writer import Writer
from tailrace_schemas.records.ids import StreamAddress, stream_address
from tailrace_schemas.records.results import Deleted, result_key

# The time in an id and the time of its first record nearly always differ by less than this.
USUAL_SKEW_MS = 1000
FORGET_INTERVAL_S = 60
# A function that finds a key's record between two times.
_Find: TypeAlias = Callable[[bytes, float, float], Awaitable[WholeRecord | None]]


@dataclass
class _Lookups:
    """The concurrent lookups of one stream. They run one at a time, so the first reads for all."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    found: StoredStream | None = None


class ResultStore:
    def __init__(self, cluster: Cluster, writer: Writer, deletions: Deletions, start_wait_s: float) -> None:
        """`start_wait_s` is how long a gateway keeps trying to write a stream's start record."""
        self._cluster, self._writer, self._deletions = cluster, writer, deletions
        self._retention_ms = cluster.settings.store_retention_hours * HOUR_MS
        self._start_wait_ms = start_wait_s * 1000
        self._lanes: dict[int, LaneIndex] = {}
        self._cache = record_cache()
        self._lookups: WeakValueDictionary[str, _Lookups] = WeakValueDictionary()
        self._in_use: WeakValueDictionary[str, StoredStream] = WeakValueDictionary()

    async def delete(self, stream_id: str) -> None:
        """Mark a stream as deleted, even if it is not stored: other topics may still have its text."""
        if address := self._in_some_lane(stream_id):
            await self._deletions.add(stream_id)
            # `deletions` is filled again from these marks if Kafka loses it.
            key = result_key(stream_id, "deleted")
            await self._writer.write(Topic.RESULTS, address.clean_lane, encode(Deleted()), key)

    async def is_deleted(self, stream_id: str) -> bool:
        await self._deletions.catch_up()
        return self._deletions.has(stream_id)

    async def get(self, stream_id: str, hold_memory: Callable[[int], None]) -> StoredStream | None:
        """Return the stream with all writes acknowledged so far. `hold_memory` gets each record's size."""
        if not (address := self._address(stream_id)):
            return None
        (index, end), _ = await asyncio.gather(self._index(address.clean_lane), self._deletions.catch_up())
        if self._deletions.has(stream_id):
            return None
        find = partial(index.find, end=end, hold_memory=hold_memory)
        lookups = self._lookups.setdefault(stream_id, _Lookups())
        async with lookups.lock:
            stored = self._in_use.get(stream_id) or await self._read_start(stream_id, address, find)
            if stored is None:
                return None
            since_ms = min(address.created_ms, stored.written_ms) - USUAL_SKEW_MS
            # A pipeline that was down may write the result late, but not after its tokens have expired.
            until_ms = stored.start.deadline + self._cluster.settings.retention_hours * HOUR_MS
            if not stored.last and (
                result := await find(result_key(stream_id, "result"), since_ms, until_ms)
            ):
                stored = await self._decode(address, result, partial(with_result, stored, result.value))
            if (
                stored
                and stored.is_waiting
                and await find(result_key(stream_id, "begun"), since_ms, until_ms)
            ):
                stored = replace(stored, has_begun=True)
            if stored:
                self._in_use[stream_id] = lookups.found = stored
            return stored

    async def run(self) -> None:
        while True:
            await asyncio.sleep(FORGET_INTERVAL_S)
            for index in self._lanes.values():
                index.forget(now_ms() - self._retention_ms - CLOCK_SKEW_MS)

    def _in_some_lane(self, stream_id: str) -> StreamAddress | None:
        address = stream_address(stream_id)
        return address if address and address.clean_lane < self._cluster.partitions(Topic.RESULTS) else None

    def _address(self, stream_id: str) -> StreamAddress | None:
        """Return the stream's address, or None if the id is invalid or has expired."""
        if address := self._in_some_lane(stream_id):
            return address if -CLOCK_SKEW_MS < now_ms() - address.created_ms < self._retention_ms else None
        return None

    async def _index(self, lane: int) -> tuple[LaneIndex, int]:
        """Return the lane's index and its current end offset."""
        while True:
            if lane not in self._lanes:
                self._lanes[lane] = LaneIndex(self._cluster, lane, self._cache)
            index = self._lanes[lane]
            if (end := await index.present_end()) is not None:
                return index, end
            if self._lanes.get(lane) is index:
                del self._lanes[lane]

    async def _read_start(self, stream_id: str, address: StreamAddress, find: _Find) -> StoredStream | None:
        until_ms = address.created_ms + self._start_wait_ms + CLOCK_SKEW_MS
        for skew_ms in (USUAL_SKEW_MS, CLOCK_SKEW_MS):
            if record := await find(result_key(stream_id, "start"), address.created_ms - skew_ms, until_ms):
                return await self._decode(
                    address, record, partial(from_start, record.value, record.timestamp)
                )
        return None

    async def _decode(
        self, address: StreamAddress, record: WholeRecord, decode: Callable[[], StoredStream]
    ) -> StoredStream | None:
        try:
            return await offload(len(record.value) * INFLATION, decode)
        except BadRecord as error:
            send_to_dead_letters(self._writer, Topic.RESULTS, address.clean_lane, record, error)
            return None
