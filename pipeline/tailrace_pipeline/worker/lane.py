"""Keeps one lane's state in step with its log, through rebalances and the loss of records."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tailrace_pipeline.core.output import LaneOutput
from tailrace_pipeline.faust.app import FaustLane
from tailrace_pipeline.faust.seeking import Seeker
from tailrace_pipeline.ledger.budgets import Budgets
from tailrace_pipeline.ledger.open_rows import OpenRows
from tailrace_pipeline.worker import instruments
from tailrace_pipeline.worker.checkpoints import Checkpoints
from tailrace_pipeline.worker.checks import Checks, LaneChecks
from tailrace_pipeline.worker.cursor import Cursor
from tailrace_pipeline.worker.fatal_streams import FatalStreamSearch
from tailrace_pipeline.worker.outputs import Outputs
from tailrace_pipeline.worker.published import Loading, Published
from tailrace_pipeline.worker.recovery import Recovery
from tailrace_pipeline.worker.watchdog import StreamWatchdog
from tailrace_runtime.clock import now_ms
from tailrace_runtime.encoding.records import BadRecord, decode_frame, encode
from tailrace_runtime.kafka.bookmarks import CHECK_INTERVAL_S, LossCheck
from tailrace_runtime.kafka.chunks import RawRecord, WholeRecord
from tailrace_runtime.kafka.cluster import STUCK_AFTER_S, Cluster
from tailrace_runtime.kafka.dead_letters import send_to_dead_letters
from tailrace_runtime.kafka.reader import Reader
from tailrace_runtime.kafka.registry import Registry
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.kafka.writer import Writer
from tailrace_schemas.records.heartbeats import LaneCheckpoint
from tailrace_schemas.records.tokens import RECORDS_LOST, Fenced

log = logging.getLogger("tailrace.pipeline")
# A lane that is behind applies at most this many bytes before its output is written.
CATCH_UP_BYTES = 256 << 10


@dataclass(frozen=True)
class WorkerParts:
    """The objects that all lanes of one worker share."""

    cluster: Cluster
    registry: Registry
    published: Published
    outputs: Outputs
    snapshot_writer: Writer
    checks: Checks
    budgets: Budgets
    open_rows: OpenRows
    # Lanes search for fatal streams one at a time, so that a death is blamed on only one stream.
    search_lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class LaneRunner:
    def __init__(self, number: int, shared: WorkerParts, watchdog: StreamWatchdog, faust: FaustLane) -> None:
        self.number, self._shared, self._watchdog = number, shared, watchdog
        self.seeker = Seeker(self, faust, self._reader())
        self.state, self._cursor = shared.published.new_lane(), Cursor()
        self.running = False
        self._checkpoints = Checkpoints(
            shared.cluster, shared.registry, number, shared.outputs, shared.snapshot_writer
        )
        self._loss_check = LossCheck(shared.cluster, Topic.TOKENS, number)
        self._checks = LaneChecks(shared.checks, number)
        self._has_run = False
        self._awaited_models: set[Loading] = set()
        self._unwritten_bytes = 0
        self._log_checked_at = 0.0
        self._waiting_since: float | None = None

    @property
    def lag(self) -> int:
        return max(self.seeker.faust.end - self._cursor.wanted, 0)

    def why_waiting(self) -> str | None:
        """Return a reason if the lane has been recovering, or waiting for a model, for too long."""
        if self._waiting_since is None or time.monotonic() - self._waiting_since < STUCK_AFTER_S:
            return None
        cluster = self._shared.cluster
        needed = ((Topic.TOKENS, self.number), (Topic.MODELS, 0), (Topic.SNAPSHOTS, self.number))
        problem = next(filter(None, (cluster.problem(*lane) for lane in needed)), None)
        return problem or f"lane {self.number} is still loading its snapshot or a model"

    @property
    def wanted(self) -> int | None:
        return self._cursor.wanted if self.running and not self._awaited_models else None

    def process(self, record: RawRecord) -> bool:
        """Apply the frame that a record completes, if it is the next one. Return whether there was one."""
        cursor = self._cursor
        if not self.seeker.is_next(record):
            return False
        entries = self._decode(message) if (message := cursor.take(record)) else []
        if missing := self._shared.published.missing(entries):
            cursor.rewind()
            self._awaited_models |= missing
            self.seeker.request_seek()
            return False
        cursor.cover(record)
        self._loss_check.note(record)
        if message:
            self._apply(message, entries)
        return message is not None

    async def skip_to(self, offset: int, *, expired: bool) -> None:
        cursor = self._cursor
        if expired:
            # Nothing is lost if this worker was replaced, and the lane was trimmed behind its successor.
            self.running = False
            await self._recover()
            self.running = True
        if self._cursor is cursor:
            if expired and self.state.streams:
                self._end_streams(offset)
            cursor.skip_to(offset)

    def _apply(self, message: WholeRecord, entries: list[Any]) -> None:
        state = self.state
        state.offset = message.first
        for entry in entries:
            state.apply(entry)
        if state.out.problems:
            self._send_to_dead_letters(message, state.out.problems[0])
            state.out.problems.clear()
        self._checkpoints.growth += len(message.value)
        self._unwritten_bytes += len(message.value)
        instruments.RECORDS.inc()

    def is_catching_up(self) -> bool:
        return self._unwritten_bytes < CATCH_UP_BYTES and self.lag > 0

    def take_output(self) -> LaneOutput:
        out = self.state.out
        self._unwritten_bytes, out.is_urgent = 0, False
        if out.asking and self.running:
            self._checks.update(self.state)
        if out.wanting and self.running:
            self._shared.budgets.update(self.number, self.state)
        while out.unrecorded:
            self._shared.open_rows.unrecorded.append(out.unrecorded.pop())
        return out

    def supervise(self) -> None:
        outputs = self._shared.outputs
        # Write buffered output, in case the frames that it was waiting for have not come.
        outputs.write_all(self.take_output(), self.number)
        instruments.observe_gaps(self.state.out.gaps)
        for stream in self._watchdog.quiet_streams(self.state, now_ms()):
            if stream.engine:
                outputs.tell_engine("probe", stream.engine, stream.id, stream.attempt)
        for decision in self._watchdog.decide(self.state, now_ms()):
            fields = decision.model_dump()
            outputs.writer.add_to_frame(Topic.TOKENS, self.number, encode([fields]))
            log.warning("Stepping in", extra={"fields": fields})
            if isinstance(decision, Fenced):
                instruments.MIGRATIONS.labels(decision.reason).inc()

    @property
    def last_checkpoint(self) -> LaneCheckpoint | None:
        return self._checkpoints.last if self._checkpoints.committed is not None else None

    @property
    def checkpoint_due(self) -> bool:
        return self.running and self._checkpoints.is_due(self.state, self._cursor)

    async def checkpoint(self) -> None:
        await self._checkpoints.write(self.state, self._cursor, self.seeker.faust)

    async def run(self) -> None:
        """Run while this worker has the lane. A rebalance cancels this task, and may start it again."""
        with self._waiting():
            await self.check_log()
            await self._recover()
        self.running = self._has_run = True
        try:
            while True:
                needs_seek = await self.seeker.watch(is_paused=bool(self._shared.outputs.why_stuck()))
                if self._log_check_is_due():
                    await self._check_earlier_record()
                await self._load_awaited_models()
                if needs_seek:
                    await self.seeker.seek()
        finally:
            self.running = False
            self._checks.cancel_all()

    async def check_log(self) -> None:
        """Fail the open streams if Kafka has lost any record that they were built from."""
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
        has_shrunk = self.seeker.has_shrunk_below(self._cursor.covered)
        return has_shrunk or time.monotonic() - self._log_checked_at > CHECK_INTERVAL_S

    async def _check_earlier_record(self) -> None:
        """Check that Kafka still has the record that was the latest at the previous call."""
        self._log_checked_at = time.monotonic()
        strays, self.state.out.strays = self.state.out.strays, set()
        last, covered = self._cursor.last_record, self._cursor.covered
        if lost := await self._loss_check.find_loss(last):
            await self._restart_after_loss(lost.timestamp)
        elif covered and not last and await self._reader().end_offset() < covered:
            # Retention had emptied the old log, so there is no record to recognise that log by.
            await self._restart_after_loss(0)
        else:
            # Abort strays only after the check. In a new log, streams whose start was skipped look stray.
            for stray in strays:
                self._shared.outputs.tell_engine("abort", *stray)

    async def _restart_after_loss(self, read_until_ms: float) -> None:
        was_running, self.running = self.running, False
        offset = await self._loss_check.offset_after_loss(read_until_ms)
        self._cursor = Cursor(offset, offset, await self._loss_check.bookmark_before(offset))
        self._end_streams(offset)
        self._checkpoints.committed = None
        self.running = was_running
        self.seeker.request_seek()

    def _end_streams(self, offset: int) -> None:
        message = "Kafka has lost records of lane %d. Its %d streams fail, and it goes on at offset %d"
        log.error(message, self.number, len(self.state.streams), offset)
        self.state.force_fail_all(RECORDS_LOST, now_ms())
        self.state.out.strays.clear()
        self._shared.outputs.write_all(self.state.out, self.number)

    async def _load_awaited_models(self) -> None:
        with self._waiting():
            if awaited := set(self._awaited_models):
                await asyncio.wait(awaited)
                self._awaited_models -= awaited

    async def _recover(self) -> None:
        shared = self._shared
        search = FatalStreamSearch(self._reader(), self.seeker.faust, shared.published, shared.search_lock)
        recovery = Recovery(shared.cluster, self.number, self._checkpoints, shared.published, search)
        if not (recovered := await recovery.newer_than(self._cursor, has_run=self._has_run)):
            return
        self.state, self._cursor = recovered.state, recovered.cursor
        offset = self._checkpoints.committed = self._cursor.safe
        self._checkpoints.has_takeover_note = search.has_left_note
        log.info("Lane %d resumes at offset %d with %d streams", self.number, offset, len(self.state.streams))
        shared.outputs.write_all(self.state.out, self.number)
        if recovered.lost_after_ms is not None:
            await self._restart_after_loss(recovered.lost_after_ms)

    def _reader(self) -> Reader:
        return Reader(self._shared.cluster, Topic.TOKENS, self.number)

    def _decode(self, message: WholeRecord) -> list[Any]:
        try:
            return decode_frame(message.value, "entries")
        except BadRecord as error:
            self._send_to_dead_letters(message, error)
            return []

    def _send_to_dead_letters(self, message: WholeRecord, error: Exception) -> None:
        send_to_dead_letters(self._shared.outputs.writer, Topic.TOKENS, self.number, message, error)
