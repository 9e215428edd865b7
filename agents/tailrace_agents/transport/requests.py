"""Reads `requests`: this engine's own records, and misaddressed records that no engine would take."""

import asyncio
import contextlib
from collections.abc import Callable

from tailrace_runtime.clock import now_ms
from tailrace_runtime.encoding.records import BadRecord
from tailrace_runtime.errors import UserError
from tailrace_runtime.kafka.chunks import WholeRecord
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.dead_letters import send_to_dead_letters
from tailrace_runtime.kafka.follower import Follower
from tailrace_runtime.kafka.reader import Reader
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.kafka.trimming import is_filler
from tailrace_runtime.kafka.writer import Writer
from tailrace_runtime.membership.heartbeats import Presence
from tailrace_schemas.records.ids import is_engine_of

# The sweep checks one lane per interval.
SWEEP_INTERVAL_S = 1
SWEEP_TIMEOUT_S = 10
REPORT_INTERVAL_S = 1
# A sweep looks back this much further, to cover the time to notice that a lane's last reader has died.
HAND_OVER_MS = 10_000
_MISADDRESSED = BadRecord("its key is not the id of an engine of this lane; send requests to a gateway")


class RequestReader:
    def __init__(self, cluster: Cluster, writer: Writer, presence: Presence) -> None:
        self._cluster, self._writer, self._presence = cluster, writer, presence
        self.follower = Follower(cluster, Topic.REQUESTS, presence.lane)
        self._swept: dict[int, Reader] = {}
        # Kafka has the `opened` entry of every job before this offset, so the lane may be trimmed up to it.
        self.reported_offset: int | None = None

    async def read(self, handle: Callable[[WholeRecord], None]) -> None:
        """Pass this engine's records to `handle`, which raises `BadRecord` for one that it cannot read."""
        own_key, lane = self._presence.id.encode(), self.follower.lane
        async for messages in self.follower.fetched():
            for message in messages:
                if message.key not in (own_key, b"") or is_filler(message.value):
                    self._check_address(message, lane)
                    continue
                try:
                    handle(message)
                except BadRecord as error:
                    send_to_dead_letters(self._writer, Topic.REQUESTS, lane, message, error)
            # New work would only add to the backlog that Kafka is not accepting.
            if self._writer.why_full():
                await self._writer.wait_for_capacity()

    async def keep_reporting(self) -> None:
        while True:
            offset = self.follower.offset
            # The jobs that were just read need a moment to write their entries.
            await asyncio.sleep(REPORT_INTERVAL_S)
            await self._writer.flush(Topic.TOKENS)
            self.reported_offset = offset

    async def sweep(self) -> None:
        """Have one engine read the lanes without an engine, where a stray record would go unnoticed."""
        while True:
            for lane in range(self._cluster.partitions(Topic.REQUESTS)):
                await asyncio.sleep(SWEEP_INTERVAL_S)
                if self._is_ours_to_sweep(lane):
                    with contextlib.suppress(TimeoutError, UserError):
                        await asyncio.wait_for(self._sweep_lane(lane), SWEEP_TIMEOUT_S)
                else:
                    self._swept.pop(lane, None)

    def _is_ours_to_sweep(self, lane: int) -> bool:
        engines = self._presence.roster.alive("engine")
        return self._presence.is_leader and not any(lane in beat.lanes for beat in engines)

    async def _sweep_lane(self, lane: int) -> None:
        reader = self._swept.get(lane)
        if reader is None or await reader.end_offset() < reader.offset:
            reader = Reader(self._cluster, Topic.REQUESTS, lane)
            a_round_ms = self._cluster.partitions(Topic.REQUESTS) * SWEEP_INTERVAL_S * 1000
            reader.seek(await reader.offset_at(now_ms() - a_round_ms - HAND_OVER_MS))
            self._swept[lane] = reader
        async for messages in reader.until(reader.end):
            for message in messages:
                self._check_address(message, lane)

    def _check_address(self, message: WholeRecord, lane: int) -> None:
        """Send a record to the dead letters, unless its key names an engine of the lane, alive or dead."""
        if not (is_engine_of(message.key, lane) or is_filler(message.value)):
            send_to_dead_letters(self._writer, Topic.REQUESTS, lane, message, _MISADDRESSED)
