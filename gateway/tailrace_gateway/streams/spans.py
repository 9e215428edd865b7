"""Describes a stream in the span of the request that started it, by OpenTelemetry's GenAI conventions."""

from opentelemetry import trace

from tailrace_gateway.streams.flight import Flight
from tailrace_gateway.types import Order
from tailrace_runtime import tracing


def describe_order(order: Order) -> None:
    if not (span := trace.get_current_span()).is_recording():
        return
    tracing.name_request(span, order.api, order.model.name)
    if not order.pooling:
        span.set_attributes(
            {
                "gen_ai.request.max_tokens": order.sampling.max_tokens,
                "gen_ai.request.temperature": order.sampling.temperature,
                "gen_ai.request.top_p": order.sampling.top_p,
                "gen_ai.request.choice.count": order.choices,
                "gen_ai.request.stream": order.stream,
            }
        )


def describe_end(flight: Flight) -> None:
    """As far as it has come when its caller leaves."""
    if not (span := trace.get_current_span()).is_recording():
        return
    last = flight.feed.last
    ending = last.payload if last and isinstance(last.payload, dict) else {}
    usage = None if flight.feed.failed_here else ending.get("usage")
    tracing.note_answer(span, flight.opened.id, flight.opened.model, usage)
    if last and last.is_error:
        tracing.note_error(span, ending.get("code", "_OTHER"))
