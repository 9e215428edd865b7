"""Describes a stream in the span of the request that started it, by OpenTelemetry's GenAI conventions."""

from opentelemetry import trace

from tailrace_gateway.streams.owned import OwnedStream
from tailrace_gateway.types import GenerationRequest
from tailrace_runtime.service import tracing


def describe_generation(generation: GenerationRequest) -> None:
    if not (span := trace.get_current_span()).is_recording():
        return
    tracing.name_request(span, generation.api, generation.model.asked_name)
    if not generation.pooling:
        span.set_attributes(
            {
                "gen_ai.request.max_tokens": generation.sampling.max_tokens,
                "gen_ai.request.temperature": generation.sampling.temperature,
                "gen_ai.request.top_p": generation.sampling.top_p,
                "gen_ai.request.choice.count": generation.choices,
                "gen_ai.request.stream": generation.stream,
            }
        )


def describe_end(stream: OwnedStream) -> None:
    """Record the stream's outcome, as far as it is known when the caller leaves."""
    if not (span := trace.get_current_span()).is_recording():
        return
    last = stream.feed.last
    ending = last.payload if last and isinstance(last.payload, dict) else {}
    usage = None if stream.feed.failed_here else ending.get("usage")
    tracing.note_answer(span, stream.opened.id, stream.opened.model, usage)
    if last and last.is_error:
        tracing.note_error(span, ending.get("code", "_OTHER"))
