"""Trims the lanes once the retention has passed, or at once for `tailrace erase`. One worker does this."""

import asyncio
import contextlib
import logging
import math

from tailrace_pipeline.trimming.plan import Offsets, TrimPlanner
from tailrace_runtime.clock import now_ms
from tailrace_runtime.encoding.records import BadRecord, decode, validate
from tailrace_runtime.errors import UserError
from tailrace_runtime.kafka.clients import TRANSIENT
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.reader import SMALL_FETCH_BYTES, Reader
from tailrace_runtime.kafka.registry import Registry
from tailrace_runtime.kafka.retention import retention_of
from tailrace_runtime.kafka.topics import HOUR_MS, TRIMMED, Topic
from tailrace_runtime.kafka.trimming import (
    FIRST_FILLER,
    SECOND_FILLER,
    TopicLane,
    TrimmingRefused,
    is_filler,
    trim,
)
from tailrace_runtime.kafka.writer import Writer
from tailrace_runtime.membership.heartbeats import Presence
from tailrace_schemas.records.cluster import (
    TRIM_POINTS_KEY,
    TRIM_REQUEST_PREFIX,
    TrimPoint,
    TrimPoints,
    TrimRequest,
)
from tailrace_schemas.records.heartbeats import Heartbeat

log = logging.getLogger("tailrace.pipeline")
ROUND_S = 3
ROUND_TIMEOUT_S = 60
# A reader that has fallen silent keeps its records for this long. A request starts within that time.
PATIENCE_S = 60
# A stream's records may outlive the retention by one part in this many.
POINTS_PER_RETENTION = 12


class Trimmer:
    def __init__(self, cluster: Cluster, registry: Registry, writer: Writer, presence: Presence) -> None:
        self._cluster, self._registry, self._writer, self._presence = cluster, registry, writer, presence
        self._heartbeats = Reader(cluster, Topic.HEARTBEATS, 0)
        self._planner: TrimPlanner | None = None
        # How far each lane has been trimmed, and at which end it needs no further filler.
        self._trimmed: Offsets = {}
        self._sealed: Offsets = {}
        # Why Kafka does not let this worker trim.
        self.refusal: str | None = None

    async def run(self) -> None:
        is_checked = False
        while True:
            try:
                async with asyncio.timeout(ROUND_TIMEOUT_S):
                    if not is_checked or self.refusal:
                        await self._check_permission()
                        is_checked = True
                    if self._presence.is_leader and not self._presence.heartbeat_problem():
                        await self._round()
                    else:
                        self._planner = None
            except UserError as refusal:
                self._note_refusal(refusal)
            except (TimeoutError, *TRANSIENT) as error:
                log.debug("Trimming failed: %r", error)
            await asyncio.sleep(ROUND_S * 10 if self.refusal else ROUND_S)

    async def _check_permission(self) -> None:
        for topic in TRIMMED:
            await self._reader(TopicLane(topic, 0)).end_offset()
            await trim(self._cluster, topic, 0, 0)
        self.refusal = None

    def _note_refusal(self, error: Exception) -> None:
        if not self.refusal:
            hours = retention_of(self._registry).backstop_ms / HOUR_MS
            hint = " `tailrace topics` prints the ACLs." * isinstance(error, TrimmingRefused)
            message = "%s. So the log keeps all text until Kafka removes it, after %g hours.%s"
            log.warning(message, str(error).removesuffix("."), hours, hint)
        self.refusal = str(error)

    async def _round(self) -> None:
        if self._planner is None:
            self._heartbeats.seek(await self._heartbeats.offset_at(now_ms() - PATIENCE_S * 1000))
            self._planner = TrimPlanner(math.ceil(PATIENCE_S / ROUND_S))
        ends = await self._ends(*(topic for topic in TRIMMED if topic is not Topic.TOKENS))
        await self._read_heartbeats(self._planner)
        tokens_ends = await self._ends(Topic.TOKENS)
        plan, ends = self._planner.plan(ends, tokens_ends), ends | tokens_ends
        expired, requested = await self._expired(plan), await self._requested()
        for lane, unneeded in plan.items():
            due = max(expired.get(lane, 0), requested.get(lane, 0))
            # Only a recovery reads snapshots, so they have no retention.
            offset = unneeded if lane.topic is Topic.SNAPSHOTS else min(unneeded, due)
            await self._trim(lane, offset, ends.get(lane, 0))

    async def _ends(self, *topics: Topic) -> Offsets:
        """Return the end of each lane. A missing topic has none, and holds up no other."""
        return {
            TopicLane(topic, lane): end
            for topic in topics
            if topic is Topic.TOKENS or not self._cluster.problem(topic)
            for lane, end in enumerate(await self._reader(TopicLane(topic, 0)).ends_of_topic())
        }

    async def _read_heartbeats(self, planner: TrimPlanner) -> None:
        reader = self._heartbeats
        if await reader.end_offset() < reader.offset:
            reader.seek(await reader.offset_at(now_ms() - PATIENCE_S * 1000))
        async for records in reader.until(reader.end):
            for record in records:
                with contextlib.suppress(BadRecord):
                    planner.hear(validate(Heartbeat, decode(record.value)))

    async def _expired(self, plan: Offsets) -> Offsets:
        """Return the plan as it was one retention ago. Plans are kept in Kafka, to outlive this worker."""
        if not (retention_ms := retention_of(self._registry).retention_ms):
            return plan
        points, now = (self._registry.get(TRIM_POINTS_KEY, TrimPoints) or TrimPoints()).points, now_ms()
        while len(points) > 1 and points[1].t <= now - retention_ms:
            del points[0]
        last = points[-1] if points else TrimPoint(t=0, offsets={})
        offsets = last.offsets | {str(lane): offset for lane, offset in plan.items() if offset}
        if offsets != last.offsets and abs(now - last.t) > retention_ms / POINTS_PER_RETENTION:
            points.append(TrimPoint(t=now, offsets=offsets))
            await self._registry.replace(TRIM_POINTS_KEY, TrimPoints(points=points))
        due = points[0].offsets if points and points[0].t <= now - retention_ms else {}
        return {TopicLane.parse(lane): offset for lane, offset in due.items()}

    async def _requested(self) -> Offsets:
        """Return how far `tailrace erase` wants the lanes trimmed, and remove the requests that are done."""
        requested: Offsets = {}
        for key in self._registry.keys(TRIM_REQUEST_PREFIX):
            request, is_done = self._registry.get(key, TrimRequest), True
            for name, target in request.lanes.items() if request else ():
                reader = self._reader(lane := TopicLane.parse(name))
                offset = max(await reader.offset_at(target.until_ms), min(target.offset, reader.end))
                requested[lane] = max(requested.get(lane, 0), offset)
                is_done = is_done and await reader.start_offset() >= offset
            if is_done:
                self._registry.remove(key)
        return requested

    async def _trim(self, lane: TopicLane, offset: int, end: int) -> None:
        if end <= self._trimmed.get(lane, 0):
            # The lane is empty, or Kafka has lost it.
            self._trimmed[lane] = 0
        is_idle = lane.topic is not Topic.SNAPSHOTS and offset >= end - 1 and self._sealed.get(lane, 0) != end
        filler = await self._filler(lane, offset, end) if is_idle else None
        if filler and await self._writer.write(*lane, filler) == end:
            offset, end = end, end + 1
        if (offset := min(offset, end - 1)) > self._trimmed.get(lane, 0):
            await trim(self._cluster, *lane, offset)
            self._trimmed[lane] = offset

    async def _filler(self, lane: TopicLane, offset: int, end: int) -> bytes | None:
        """Return the filler that should replace the lane's last record now, if any."""
        last = await self._reader(lane).record_at(end - 1)
        if last is None or last.value == SECOND_FILLER:
            self._sealed[lane] = end
            return None
        if now_ms() > last.timestamp + retention_of(self._registry).segment_ms + 1000:
            return SECOND_FILLER if offset == end or is_filler(last.value) else None
        return FIRST_FILLER if offset == end and not is_filler(last.value) else None

    def _reader(self, lane: TopicLane) -> Reader:
        return Reader(self._cluster, *lane, SMALL_FETCH_BYTES)
