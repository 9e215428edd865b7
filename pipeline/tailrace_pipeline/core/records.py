"""Builds a stream's metrics record (`RequestMetrics`), and decides when it is published.

A gateway can give up on an answer that the engine has finished, as when no worker reads the lane in time.
The gateway's entry then comes after the stream's end. So the record of a completed stream waits for the
gateway's last entry, and reports the outcome that the client received.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from tailrace_pipeline.core.calls import calls_digest
from tailrace_pipeline.core.choice import StagedChoice
from tailrace_pipeline.core.output import LaneOutput, SpanInfo
from tailrace_pipeline.core.stream import Stream
from tailrace_runtime.events import without_quotations
from tailrace_schemas.base import VERSION
from tailrace_schemas.records.clean import CANCELLED
from tailrace_schemas.records.snapshots import Undelivered
from tailrace_schemas.records.tokens import ABANDONED, BUDGET_REFUSALS, Failure


class MetricsRecords:
    def __init__(self, out: LaneOutput) -> None:
        self._out = out
        self.undelivered: dict[str, Undelivered] = {}

    def add(self, stream: Stream) -> None:
        opened = stream.opened
        is_refused = stream.accepted_t is None and stream.failure and stream.failure.code in BUDGET_REFUSALS
        # Stored lanes may mark an abandoned stream with an `opened` entry that carries this failure.
        if stream.failure == ABANDONED or is_refused:
            self._out.unrecorded.append(stream.id)
            return
        record = _metrics_record(stream)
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
        record = waiting.record | {**_ending(error), "finish_reason": None} if error else waiting.record
        self._publish(record, SpanInfo(waiting.span, waiting.moves))

    def restore(self, undelivered: Iterable[Undelivered]) -> None:
        self.undelivered = {waiting.record["request_id"]: waiting for waiting in undelivered}

    def _publish(self, record: dict[str, Any], span_info: SpanInfo) -> None:
        self._out.metrics.append(record)
        if span_info.gateway_span or span_info.moves:
            self._out.span_infos[record["request_id"]] = span_info


def _metrics_record(stream: Stream) -> dict[str, Any]:
    opened, choices, usage = stream.opened, stream.choices, stream.usage()
    starts = {choice: choice.first_t for choice in choices if choice.first_t is not None}
    later_tokens = sum(max(len(choice.tokens) - choice.first_step, 0) for choice in starts)
    later_ms = sum(choice.last_t - first_t for choice, first_t in starts.items())
    return {
        "v": VERSION,
        "request_id": stream.id,
        "model": opened.model,
        "api": opened.api,
        **_ending(stream.failure),
        "finish_reason": choices[0].machine.finish_reason if choices and choices[0].is_over else None,
        "started_at_ms": opened.t,
        "choices": opened.choices,
        **usage,
        "tool_calls": sum(choice.machine.tool_calls for choice in choices),
        "malformed_tool_calls": sum(choice.machine.malformed_calls for choice in choices),
        "queue_ms": _queue_ms(stream),
        "ttft_ms": _ms(min(starts.values()) - opened.t) if starts else None,
        "duration_ms": _ms(stream.ended_t - opened.t),
        "itl_mean_ms": _ms(later_ms / later_tokens) if later_tokens else None,
        "itl_max_ms": _ms(max(choice.longest_gap for choice in starts)) if later_tokens else None,
        "jailed_ms": _ms(sum(choice.jailed_ms for choice in choices)),
        "attempts": stream.attempt + (0 if stream.prefill_engine else 1),
        "engine": stream.engine,
        "key_name": opened.key_name,
        "user": opened.user,
        "x_request_id": opened.x_request_id,
        "traceparent": opened.traceparent,
        "replayed": opened.replayed,
        "service_tier": "batch" if opened.queued else "default",
        "batch_id": opened.batch_id,
        "custom_id": opened.custom_id,
        "response_id": opened.response_id,
        "model_version": stream.model_version,
        "prefill_engine": stream.prefill_engine,
        "guard_hits": _guard_hits(stream),
        "key_id": opened.key_id,
        # A prompt that no engine has accepted costs nothing.
        "cost": opened.price and opened.price.cost({} if stream.accepted_t is None else usage),
        "route": opened.route,
        "mirror_of": opened.mirror_of,
        "calls_digest": opened.calls_salt
        and calls_digest(opened.calls_salt, (one.calls for one in choices if one.calls)),
    }


def _queue_ms(stream: Stream) -> float | None:
    if stream.accepted_t is None:
        return None
    until = stream.ended_t if stream.waits_for_slot else stream.slot_t or stream.accepted_t
    return _ms(until - stream.opened.t)


def _guard_hits(stream: Stream) -> dict[str, int]:
    if not (guarding := stream.opened.guarding):
        return {}
    chains = (choice.machine.chain for choice in stream.choices if isinstance(choice, StagedChoice))
    return dict(sum((chain.hits for chain in chains), Counter(guarding.input_hits)))


def _ending(failure: Failure | None) -> dict[str, str | None]:
    """Return the fields of a metrics record that say how its stream ended."""
    if failure is None:
        return {"status": "completed", "error_code": None, "error_message": None}
    status = "cancelled" if failure.code == CANCELLED else "failed"
    return {
        "status": status,
        "error_code": failure.code,
        "error_message": without_quotations(failure.message),
    }


def _ms(span: float) -> float:
    """Round a duration and clamp it at zero, since its ends come from different machines' clocks."""
    return round(max(span, 0.0), 3)
