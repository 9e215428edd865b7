"""Decides when a stream's metrics record is published.

A gateway can give up on an answer that the engine has finished, as when no worker reads the lane in time.
The gateway's entry then comes after the stream's end. So the record of a completed stream waits for the
gateway's last entry, and reports the outcome that the client received.
"""

from collections.abc import Iterable
from typing import Any

from tailrace_pipeline.core.accounts import ending, metrics_record
from tailrace_pipeline.core.output import LaneOutput, SpanInfo
from tailrace_pipeline.core.stream import Stream
from tailrace_schemas.records.snapshots import Undelivered
from tailrace_schemas.records.tokens import ABANDONED, Failure


class MetricsRecords:
    def __init__(self, out: LaneOutput) -> None:
        self._out = out
        self.undelivered: dict[str, Undelivered] = {}

    def add(self, stream: Stream) -> None:
        opened = stream.opened
        # Stored lanes may mark an abandoned stream with an `opened` entry that carries this failure.
        if stream.failure == ABANDONED:
            return
        record = metrics_record(stream, stream.failure, stream.ended_t)
        if stream.cancel_reason:
            record["error_code"] = stream.cancel_reason
        if stream.failure is None and opened.confirms_delivery and opened.gateway:
            self.undelivered[stream.id] = Undelivered(
                record=record,
                gateway=opened.gateway,
                deadline=opened.deadline,
                span=opened.span,
                moves=stream.moves,
            )
        else:
            self._publish(record, SpanInfo(opened.span, stream.moves))

    def release(self, stream_id: str, error: Failure | None = None) -> None:
        """Publish a waiting record. `error` is what the client got instead of the answer, if anything."""
        waiting = self.undelivered.pop(stream_id)
        record = waiting.record | {**ending(error), "finish_reason": None} if error else waiting.record
        self._publish(record, SpanInfo(waiting.span, waiting.moves))

    def restore(self, undelivered: Iterable[Undelivered]) -> None:
        self.undelivered = {waiting.record["request_id"]: waiting for waiting in undelivered}

    def _publish(self, record: dict[str, Any], span_info: SpanInfo) -> None:
        self._out.metrics.append(record)
        if span_info.gateway_span or span_info.moves:
            self._out.span_infos[record["request_id"]] = span_info
