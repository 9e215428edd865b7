"""Kept streams. Kafka's `results` topic holds them, and a stream's id says near which time to look."""

import asyncio
import math
from dataclasses import dataclass

from tailrace_gateway.streams.results.deletions import Deletions
from tailrace_gateway.streams.results.index import LaneIndex, record_cache
from tailrace_runtime.clock import CLOCK_SKEW_MS, now_ms
from tailrace_runtime.codec import BadRecord, decode, encode, validate
from tailrace_runtime.kafka.chunks import WholeRecord
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.dead_letters import set_aside
from tailrace_runtime.kafka.topics import HOUR_MS, Topic
from tailrace_runtime.kafka.writer import Writer
from tailrace_schemas.clean import Event
from tailrace_schemas.ids import StreamAddress, stream_address
from tailrace_schemas.results import Deleted, Result, Start, result_key

# The time in an id and that of its first record nearly always agree this well.
USUAL_SKEW_MS = 1000
FORGET_INTERVAL_S = 60


@dataclass(frozen=True, slots=True)
class Stored:
    start: Start
    # All its events, or None while it runs.
    events: list[Event] | None


class Store:
    def __init__(self, cluster: Cluster, writer: Writer, deletions: Deletions, start_wait_s: float) -> None:
        """`start_wait_s` is for how long a gateway tries to write a stream's start."""
        self._cluster, self._writer, self._deletions = cluster, writer, deletions
        self._retention_ms = cluster.settings.store_retention_hours * HOUR_MS
        self._start_wait_ms = start_wait_s * 1000
        self._lanes: dict[int, LaneIndex] = {}
        self._cache = record_cache()

    async def delete(self, stream_id: str) -> None:
        if address := self._address(stream_id):
            key = result_key(stream_id, "deleted")
            await self._deletions.add(stream_id)
            await self._writer.write(Topic.RESULTS, address.clean_lane, encode(Deleted()), key)

    async def get(self, stream_id: str) -> Stored | None:
        """Sees whatever was acknowledged before the call."""
        if not (address := self._address(stream_id)):
            return None
        (index, end), deletions_known = await asyncio.gather(
            self._index(address.clean_lane), self._deletions.knows_all()
        )
        if self._deletions.has(stream_id):
            return None
        if not (message := await self._find_start(index, stream_id, address.created_ms, end)):
            return None
        since_ms = min(address.created_ms, message.timestamp) - USUAL_SKEW_MS
        deleted_key = result_key(stream_id, "deleted")
        if not deletions_known and await index.find(deleted_key, since_ms, math.inf, end):
            return None
        try:
            start = validate(Start, decode(message.value))
            # A pipeline that was down may write the result late, but not after its tokens have expired.
            until_ms = start.deadline + self._cluster.settings.retention_hours * HOUR_MS
            if not (result := await index.find(result_key(stream_id, "result"), since_ms, until_ms, end)):
                return Stored(start, None)
            message = result
            return Stored(start, validate(Result, decode(message.value)).events)
        except BadRecord as error:
            set_aside(self._writer, Topic.RESULTS, address.clean_lane, message, error)
            return None

    async def run(self) -> None:
        while True:
            await asyncio.sleep(FORGET_INTERVAL_S)
            for index in self._lanes.values():
                index.forget(now_ms() - self._retention_ms - CLOCK_SKEW_MS)

    def _address(self, stream_id: str) -> StreamAddress | None:
        address = stream_address(stream_id)
        if address and address.clean_lane < self._cluster.partitions(Topic.RESULTS):
            return address if -CLOCK_SKEW_MS < now_ms() - address.created_ms < self._retention_ms else None
        return None

    async def _index(self, lane: int) -> tuple[LaneIndex, int]:
        """With the lane's present end."""
        while True:
            if lane not in self._lanes:
                self._lanes[lane] = LaneIndex(self._cluster, lane, self._cache)
            index = self._lanes[lane]
            if (end := await index.present_end()) is not None:
                return index, end
            if self._lanes.get(lane) is index:
                del self._lanes[lane]

    async def _find_start(
        self, index: LaneIndex, stream_id: str, created_ms: int, end: int
    ) -> WholeRecord | None:
        key, until_ms = result_key(stream_id, "start"), created_ms + self._start_wait_ms + CLOCK_SKEW_MS
        for skew_ms in (USUAL_SKEW_MS, CLOCK_SKEW_MS):
            if message := await index.find(key, created_ms - skew_ms, until_ms, end):
                return message
        return None
