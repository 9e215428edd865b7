"""Writes the core's output to its topics, through Faust's producer, and results to the database."""

import asyncio
import contextlib
from collections import defaultdict
from typing import Any, Literal

from tailrace_pipeline.core.output import CleanRow, LaneOutput, SpanInfo
from tailrace_pipeline.worker import instruments
from tailrace_pipeline.worker.results import ResultWriter
from tailrace_pipeline.worker.spans import emit_spans
from tailrace_runtime.encoding.records import encode
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.kafka.writer import Writer
from tailrace_runtime.service import tracing
from tailrace_schemas.base import VERSION
from tailrace_schemas.records.ids import member_lane

# This is small enough that a piece seldom exceeds the size of a record.
EVENTS_PER_PIECE = 2048
# Every record for these topics has a stream waiting for it.
_URGENT = (Topic.CLEAN, Topic.REQUESTS, Topic.TOKENS)


class Outputs:
    def __init__(self, writer: Writer, results: ResultWriter, backstop_ms: float) -> None:
        self.writer, self.results = writer, results
        results.on_committed = self._release
        # These events wait for their stream's result to be written. They are by stream and `clean` lane.
        self._held: dict[str, defaultdict[int, list[CleanRow]]] = {}
        # An unwritten record blocks checkpoints, and the last checkpoint's tokens must not expire meanwhile.
        self._longest_delay_s = backstop_ms / 1000 / 2

    def write_all(self, out: LaneOutput, lane: int) -> None:
        self._write_clean(out)
        self._write_metrics(out, lane)
        for engine, command in out.commands:
            self._command(engine, command)
        out.commands.clear()

    def tell_engine(self, kind: Literal["abort", "probe"], engine: str, stream_id: str, attempt: int) -> None:
        self._command(engine, {"v": VERSION, "type": kind, "id": stream_id, "attempt": attempt})

    async def flush(self) -> None:
        """Wait until all output so far is acknowledged, including events that wait for a result."""
        await self.results.flush()
        await self.writer.flush()

    async def wait_for_capacity(self) -> None:
        await self.writer.wait_for_capacity()
        while self.writer.backlog and self._why_overdue():
            await asyncio.sleep(0.1)

    def why_stuck(self) -> str | None:
        """Return why output is stuck, if it is. Metrics may lag behind streams, up to a size and an age."""
        return self.writer.why_full() or self.writer.why_stuck(_URGENT) or self._why_overdue()

    def _why_overdue(self) -> str | None:
        return self.writer.why_stuck([Topic.METRICS], self._longest_delay_s)

    def _write_clean(self, out: LaneOutput) -> None:
        """Write events. A stored stream's last events follow its result, so that readers can look it up."""
        for stream_id in out.begun:
            self.results.add(stream_id, None)
        out.begun.clear()
        for stream_id, result in out.results:
            self._held.setdefault(stream_id, defaultdict(list))
            self.results.add(stream_id, result)
        out.results.clear()
        if self._held:
            self._hold_rows(out.events)
        self._write_rows(out.events)

    def _write_metrics(self, out: LaneOutput, lane: int) -> None:
        for record in out.metrics:
            self.writer.send(Topic.METRICS, lane, encode(record), record["request_id"].encode())
            instruments.observe(record)
            span_info = out.span_infos.pop(record["request_id"], None)
            if tracing.is_on() and not record["replayed"]:
                emit_spans(record, span_info or SpanInfo())
        out.metrics.clear()

    def _hold_rows(self, by_lane: dict[int, list[CleanRow]]) -> None:
        for clean_lane, rows in by_lane.items():
            others = []
            for row in rows:
                if row[0] in self._held:
                    self._held[row[0]][clean_lane].append(row)
                else:
                    others.append(row)
            rows[:] = others

    def _release(self, stream_id: str) -> None:
        self._write_rows(self._held.pop(stream_id, {}))

    def _write_rows(self, by_lane: dict[int, list[CleanRow]]) -> None:
        for clean_lane, rows in by_lane.items():
            for start in range(0, len(rows), EVENTS_PER_PIECE):
                piece = encode(rows[start : start + EVENTS_PER_PIECE])
                self.writer.add_to_frame(Topic.CLEAN, clean_lane, piece)
            rows.clear()

    def _command(self, engine: str, command: dict[str, Any]) -> None:
        # An id that names no lane came from a damaged record, and there is no such engine.
        with contextlib.suppress(ValueError, IndexError, AttributeError):
            self.writer.send(Topic.REQUESTS, member_lane(engine), encode(command), engine.encode())
