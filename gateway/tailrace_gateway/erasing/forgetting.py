"""Has the log trimmed past the erased streams, and waits until it is. A pipeline worker does the trimming."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable
from typing import NamedTuple

from tailrace_gateway.erasing.log_search import Mentions
from tailrace_runtime.clock import now_ms
from tailrace_runtime.encoding.records import BadRecord, decode, validate
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.reader import SMALL_FETCH_BYTES, Reader
from tailrace_runtime.kafka.registry import Registry
from tailrace_runtime.kafka.retention import retention_of
from tailrace_runtime.kafka.scanning import with_kafka_timeout
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.kafka.trimming import TopicLane
from tailrace_schemas.records.cluster import TRIM_REQUEST_PREFIX, TrimRequest, TrimTarget
from tailrace_schemas.records.heartbeats import Heartbeat
from tailrace_schemas.records.ids import stream_address

POLL_INTERVAL_S = 1
WORKER_WAIT_S = 20
# A stream is named once it has held up the trimming for this long.
NAME_AFTER_S = 8
# With segments up to this long, the wait lasts until the broker has removed their files too.
SHORT_SEGMENT_MS = 60_000
# The embedded broker removes a trimmed segment within this time.
REMOVAL_S = 7


class Outcome(NamedTuple):
    # Why the log could not be trimmed, if it could not.
    problem: str | None
    # By about this time, the brokers' disks no longer have the text.
    gone_by_ms: float


class _CannotTrim(Exception):
    pass


class Forgetting:
    def __init__(
        self, cluster: Cluster, registry: Registry, mentions: Mentions, tell: Callable[[str], None]
    ) -> None:
        self._cluster, self._registry, self._mentions, self._tell = cluster, registry, mentions, tell
        self._retention, self._key = retention_of(registry), TRIM_REQUEST_PREFIX + secrets.token_hex(8)
        self._targets: dict[TopicLane, TrimTarget] = {}
        self._heartbeats = Reader(cluster, Topic.HEARTBEATS, 0)
        self._worker_heard_at = time.monotonic()
        # Since when each stream has been in the way. One that has been named counts as never.
        self._blocking_since: dict[str, float] = {}

    async def run(self) -> Outcome:
        await self._mentions.read()
        if not self._mentions.last:
            return Outcome(None, now_ms())
        self._heartbeats.seek(await with_kafka_timeout(self._cluster, self._heartbeats.end_offset()))
        await self._request()
        waits_for_disk = self._retention.segment_ms <= SHORT_SEGMENT_MS
        try:
            while True:
                left = await with_kafka_timeout(self._cluster, self._lanes_left(waits_for_disk))
                if await self._mentions.read():
                    await self._request()
                elif not left:
                    break
                await with_kafka_timeout(self._cluster, self._hear_workers(left))
                await asyncio.sleep(POLL_INTERVAL_S)
        except _CannotTrim as reason:
            return Outcome(str(reason), self._until_ms + self._retention.backstop_ms)
        if waits_for_disk:
            await asyncio.sleep(REMOVAL_S)
            return Outcome(None, now_ms())
        return Outcome(None, max(self._until_ms + self._retention.segment_ms, now_ms()))

    @property
    def _until_ms(self) -> float:
        return max(target.until_ms for target in self._targets.values())

    async def _request(self) -> None:
        """Ask for the trimming. The request outlives this command."""
        for lane, record in self._mentions.last.items():
            until_ms = min(record.timestamp, now_ms()) + self._retention.segment_ms
            self._targets[lane] = TrimTarget(offset=record.offset + 1, until_ms=until_ms)
            if lane.topic is Topic.TOKENS:
                self._targets[TopicLane(Topic.SNAPSHOTS, lane.lane)] = TrimTarget(offset=0, until_ms=until_ms)
        request = TrimRequest(lanes={str(lane): target for lane, target in self._targets.items()})
        await with_kafka_timeout(self._cluster, self._registry.replace(self._key, request))

    async def _lanes_left(self, waits_for_disk: bool) -> set[TopicLane]:
        left = set()
        for lane, target in self._targets.items():
            reader = Reader(self._cluster, *lane, SMALL_FETCH_BYTES)
            if (first := await reader.first_since(0)) and (
                first.offset < target.offset or (waits_for_disk and first.timestamp < target.until_ms)
            ):
                left.add(lane)
        return left

    async def _hear_workers(self, left: set[TopicLane]) -> None:
        async for records in self._heartbeats.until():
            for record in records:
                with contextlib.suppress(BadRecord):
                    if (beat := validate(Heartbeat, decode(record.value))).role == "pipeline":
                        self._hear_worker(beat, left)
        if time.monotonic() - self._worker_heard_at > WORKER_WAIT_S:
            raise _CannotTrim("No pipeline worker is running. The next to start will trim the log")

    def _hear_worker(self, beat: Heartbeat, left: set[TopicLane]) -> None:
        now = self._worker_heard_at = time.monotonic()
        if beat.cannot_trim:
            raise _CannotTrim(beat.cannot_trim.removesuffix("."))
        for stream in (stream for checkpoint in beat.checkpoints for stream in checkpoint.oldest):
            address, lanes = stream_address(stream.id), left.intersection(map(TopicLane.parse, stream.lanes))
            is_older = address and any(address.created_ms <= self._targets[lane].until_ms for lane in lanes)
            if is_older and now - self._blocking_since.setdefault(stream.id, now) > NAME_AFTER_S:
                self._blocking_since[stream.id] = float("inf")
                self._tell(f"Waiting for {stream.id}, which still runs in the same lanes.")
