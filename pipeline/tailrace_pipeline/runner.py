"""Keeps one lane's state in step with its log, whatever Faust and Kafka do.

The agent serves all lanes, so it never waits for one. A lane that is not ready for a record lets it pass,
and has Faust seek back when it is.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from tailrace_pipeline import instruments
from tailrace_pipeline.checkpoints import Checkpoints
from tailrace_pipeline.core.lane import LaneState
from tailrace_pipeline.core.output import LaneOutput
from tailrace_pipeline.cursor import Cursor
from tailrace_pipeline.fatal_streams import FatalStreamSearch
from tailrace_pipeline.faust_app import FaustLane
from tailrace_pipeline.outputs import Outputs
from tailrace_pipeline.recovery import Recovery
from tailrace_pipeline.vocabularies import Vocabularies
from tailrace_pipeline.watchdog import StreamWatchdog
from tailrace_runtime.clock import now_ms
from tailrace_runtime.codec import BadRecord, decode_frame, encode
from tailrace_runtime.kafka.bookmarks import CHECK_INTERVAL_S, LossCheck
from tailrace_runtime.kafka.chunks import RawRecord, WholeRecord
from tailrace_runtime.kafka.cluster import STUCK_AFTER_S, Cluster
from tailrace_runtime.kafka.dead_letters import set_aside
from tailrace_runtime.kafka.reader import Reader
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.kafka.writer import Writer
from tailrace_schemas.tokens import RECORDS_LOST, Fenced

log = logging.getLogger("tailrace.pipeline")
# The most of a backlog to work through before its output goes out.
GATHER_BYTES = 256 << 10
LOOK_INTERVAL_S = 0.5


@dataclass(frozen=True)
class WorkerParts:
    """What the lanes of one worker share."""

    cluster: Cluster
    vocabularies: Vocabularies
    outputs: Outputs
    # Snapshots are large, and would hold tokens up in Faust's producer.
    snapshot_writer: Writer


class Frame(NamedTuple):
    message: WholeRecord
    entries: list[Any]


class LaneRunner:
    def __init__(self, number: int, shared: WorkerParts, watchdog: StreamWatchdog, faust: FaustLane) -> None:
        self.number, self._shared, self._watchdog, self.faust = number, shared, watchdog, faust
        self.state, self._cursor = LaneState(shared.vocabularies.get), Cursor()
        self.running = False
        self._checkpoints = Checkpoints(shared.cluster, number, shared.outputs, shared.snapshot_writer)
        self._loss_check = LossCheck(shared.cluster, Topic.TOKENS, number)
        self._has_run = False
        # Set when Faust is not where the cursor is.
        self._astray = asyncio.Event()
        self._awaited_models: set[str] = set()
        self._gathered = 0
        self._log_checked_at = 0.0
        self._waiting_since: float | None = None

    @property
    def lag(self) -> int:
        return max(self.faust.end - self._cursor.wanted, 0)

    def why_waiting(self) -> str | None:
        """If it has been recovering, or waiting for a model, for long."""
        if self._waiting_since is None or time.monotonic() - self._waiting_since < STUCK_AFTER_S:
            return None
        cluster = self._shared.cluster
        needed = ((Topic.TOKENS, self.number), (Topic.MODELS, 0), (Topic.SNAPSHOTS, self.number))
        problem = next(filter(None, (cluster.problem(*lane) for lane in needed)), None)
        return problem or f"lane {self.number} is still loading its snapshot or a model"

    def admit(self, record: RawRecord) -> Frame | None:
        """The frame that a record completes, if that is the next one. It must be applied at once."""
        cursor = self._cursor
        if not self.running or record.offset != cursor.wanted:
            if not self.running or record.offset > cursor.wanted:
                self._astray.set()
            return None
        frame = self._decode(message) if (message := cursor.take(record)) else None
        if frame and (missing := self._shared.vocabularies.missing(frame.entries)):
            cursor.rewind()
            self._awaited_models |= missing
            self._astray.set()
            return None
        cursor.cover(record)
        self._loss_check.note(record)
        return frame

    def apply(self, frame: Frame) -> None:
        state = self.state
        for entry in frame.entries:
            state.apply(entry)
        if state.out.problems:
            self._set_aside(frame.message, state.out.problems[0])
            state.out.problems.clear()
        self._checkpoints.growth += len(frame.message.value)
        self._gathered += len(frame.message.value)
        instruments.RECORDS.inc()

    def is_catching_up(self) -> bool:
        return self._gathered < GATHER_BYTES and self.lag > 0

    def take_output(self) -> LaneOutput:
        self._gathered, self.state.out.is_urgent = 0, False
        return self.state.out

    def supervise(self) -> None:
        outputs = self._shared.outputs
        # In case the frames that it was gathering for have not come.
        outputs.write_all(self.take_output(), self.number)
        instruments.observe_gaps(self.state.out.gaps)
        for decision in self._watchdog.decide(self.state, now_ms()):
            fields = decision.model_dump()
            outputs.writer.add_to_frame(Topic.TOKENS, self.number, encode([fields]))
            log.warning("Stepping in", extra={"fields": fields})
            if isinstance(decision, Fenced):
                instruments.MIGRATIONS.labels(decision.reason).inc()

    @property
    def checkpoint_due(self) -> bool:
        return self.running and self._checkpoints.is_due(self.state, self._cursor)

    async def checkpoint(self) -> None:
        await self._checkpoints.write(self.state, self._cursor, self.faust)

    async def run(self) -> None:
        """For as long as the lane is this worker's. A rebalance cancels it, and may start it again."""
        with self._waiting():
            await self.check_log()
            await self._recover()
        self.running = self._has_run = True
        try:
            while True:
                wanted = self._cursor.wanted
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(LOOK_INTERVAL_S):
                        await self._astray.wait()
                if self._log_check_is_due():
                    await self._check_earlier_record()
                stalled = self.lag and self._cursor.wanted == wanted and not self._shared.outputs.why_stuck()
                if stalled or self._astray.is_set():
                    await self._put_faust_right()
        finally:
            self.running = False

    async def check_log(self) -> None:
        """Ends the open streams if Kafka has lost any of what led to them."""
        await self._check_earlier_record()
        await self._check_earlier_record()

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        self._waiting_since = time.monotonic()
        try:
            yield
        finally:
            self._waiting_since = None

    def _log_check_is_due(self) -> bool:
        # Faust moves on silently from an offset that the lane no longer has. Only the lane's end tells.
        has_shrunk = 0 < self.faust.end < self._cursor.covered
        return has_shrunk or time.monotonic() - self._log_checked_at > CHECK_INTERVAL_S

    async def _check_earlier_record(self) -> None:
        """Each call checks the record that was the last at the call before."""
        self._log_checked_at = time.monotonic()
        strays, self.state.out.strays = self.state.out.strays, set()
        last, covered = self._cursor.last_record, self._cursor.covered
        if lost := await self._loss_check.find_loss(last):
            await self._start_afresh(lost.timestamp)
        elif covered and not last and await self._reader().end_offset() < covered:
            # Retention had emptied the old log, which left no record to know it by.
            await self._start_afresh(0)
        else:
            # Only now: in a new log, streams whose start was passed over would look like strays.
            self._shared.outputs.abort_strays(strays)

    async def _start_afresh(self, read_until_ms: float) -> None:
        was_running, self.running = self.running, False
        offset = await self._loss_check.offset_after_loss(read_until_ms)
        self._cursor = Cursor(offset, offset, await self._loss_check.bookmark_before(offset))
        self._end_streams(offset)
        self._checkpoints.committed = None
        self.running = was_running
        self._astray.set()

    def _end_streams(self, offset: int) -> None:
        message = "Kafka has lost records of lane %d. Its %d streams fail, and it goes on at offset %d"
        log.error(message, self.number, len(self.state.streams), offset)
        self.state.disown_all(RECORDS_LOST, now_ms())
        self.state.out.strays.clear()
        self._shared.outputs.write_all(self.state.out, self.number)

    async def _put_faust_right(self) -> None:
        self._astray.clear()
        with self._waiting():
            for model_hash in list(self._awaited_models):
                await self._shared.vocabularies.need(model_hash)
                self._awaited_models.discard(model_hash)
        await self._pass_obstacles()
        await self.faust.seek(self._cursor.wanted)

    async def _pass_obstacles(self) -> None:
        """Looks for what Faust would never get past: offsets without a record, and damaged batches."""
        reader, cursor = self._reader(), self._cursor
        while not self._awaited_models:
            wanted = cursor.wanted
            reader.seek(wanted)
            if wanted >= await reader.end_offset():
                return
            records = await reader.fetch_records()
            first = records[0].offset if records else reader.offset
            expired = first > wanted and wanted < await reader.start_offset()
            if cursor.wanted != wanted:
                return
            if expired and self.state.streams:
                self._end_streams(first)
            if first > wanted:
                cursor.skip_to(first)
            if not reader.met_damage:
                return
            # Faust loses the sound records that it fetches together with a damaged one.
            for record in records:
                if frame := self.admit(record):
                    self.apply(frame)

    async def _recover(self) -> None:
        shared = self._shared
        search = FatalStreamSearch(self._reader(), self.faust, shared.vocabularies)
        recovery = Recovery(shared.cluster, self.number, self._checkpoints, shared.vocabularies, search)
        if not (recovered := await recovery.newer_than(self._cursor, has_run=self._has_run)):
            return
        self.state, self._cursor = recovered.state, recovered.cursor
        offset = self._checkpoints.committed = self._cursor.safe
        self._checkpoints.has_takeover_note = search.has_left_note
        log.info("Lane %d resumes at offset %d with %d streams", self.number, offset, len(self.state.streams))
        shared.outputs.write_all(self.state.out, self.number)
        if recovered.lost_after_ms is not None:
            await self._start_afresh(recovered.lost_after_ms)

    def _reader(self) -> Reader:
        return Reader(self._shared.cluster, Topic.TOKENS, self.number)

    def _decode(self, message: WholeRecord) -> Frame:
        try:
            return Frame(message, decode_frame(message.value, "entries"))
        except BadRecord as error:
            self._set_aside(message, error)
            return Frame(message, [])

    def _set_aside(self, message: WholeRecord, error: Exception) -> None:
        set_aside(self._shared.outputs.writer, Topic.TOKENS, self.number, message, error)
