"""Builds a stream's spans from its metrics record after it ends, so tracing costs nothing per token."""

from itertools import pairwise
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context

from tailrace_pipeline.core.output import SpanInfo
from tailrace_runtime.service import tracing


def emit_spans(record: dict[str, Any], span_info: SpanInfo) -> None:
    """Emit the spans, with times that come from the clocks of the gateway and the engines."""
    began, ended = record["started_at_ms"], record["started_at_ms"] + record["duration_ms"]
    parent = tracing.context_of(span_info.gateway_span or record["traceparent"])
    if not span_info.gateway_span:
        # Queued work has no HTTP request, and its gateway may not trace.
        whole = _span("", parent, began, record)
        tracing.name_request(whole, record["api"], record["model"])
        _end(whole, ended, record)
        parent = trace.set_span_in_context(whole)

    # List each phase that the stream reached, with its start. A phase lasts until the next one starts.
    offsets = {"queue": 0, "prefill": record["queue_ms"], "decode": record["ttft_ms"]}
    phases = [(name, began + offset) for name, offset in offsets.items() if offset is not None]
    for (name, start), (_, end) in pairwise(phases):
        _span(name, parent, start, record).end(_ns(max(end, start)))
    name, start = phases[-1]
    _end(_span(name, parent, start, record), max(ended, start), record)

    for move in span_info.moves:
        span = _span("move", parent, move.began, record)
        span.set_attributes({"tailrace.engine": move.engine, "tailrace.move.reason": move.reason})
        span.end(_ns(max(move.ended or ended, move.began)))


def _span(name: str, parent: Context, start_ms: float, record: dict[str, Any]) -> trace.Span:
    attributes = {
        "gen_ai.response.id": record["request_id"],
        "gen_ai.request.model": record["model"],
        "tailrace.engine": record["engine"],
        "tailrace.model_version": record["model_version"],
    }
    known = {key: value for key, value in attributes.items() if value is not None}
    return tracing.tracer().start_span(name, parent, attributes=known, start_time=_ns(start_ms))


def _end(span: trace.Span, end_ms: float, record: dict[str, Any]) -> None:
    """Add the stream's outcome to a span that lasts until the stream's end, and end the span."""
    tracing.note_answer(span, record["request_id"], record["model"], record)
    if record["finish_reason"]:
        span.set_attribute("gen_ai.response.finish_reasons", [record["finish_reason"]])
    if record["ttft_ms"] is not None:
        span.set_attribute("gen_ai.response.time_to_first_chunk", record["ttft_ms"] / 1000)
    if record["status"] == "failed":
        tracing.note_error(span, record["error_code"])
    span.end(_ns(end_ms))


def _ns(milliseconds: float) -> int:
    return round(milliseconds * 1000) * 1000
