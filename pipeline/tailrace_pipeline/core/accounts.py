"""A stream's usage, and its metrics record (`RequestMetrics`)."""

from typing import Any, Protocol

from tailrace_pipeline.core.choice import Choice
from tailrace_schemas.base import VERSION
from tailrace_schemas.records.clean import CANCELLED
from tailrace_schemas.records.tokens import Failure, Opened


class Accountable(Protocol):
    """The attributes of a stream that its usage and its metrics record are computed from."""

    id: str
    opened: Opened
    choices: list[Choice]
    cached: dict[int, int]
    measured: int | None
    accepted_t: float | None
    attempt: int
    engine: str | None
    model_version: str | None


def usage(stream: Accountable) -> dict[str, int]:
    prompt_tokens = stream.measured or stream.opened.prompt_tokens
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": sum(len(choice.tokens) for choice in stream.choices),
        "cached_tokens": min(sum(stream.cached.values()), prompt_tokens),
        "reasoning_tokens": sum(choice.machine.reasoning_tokens for choice in stream.choices),
    }


def metrics_record(stream: Accountable, failure: Failure | None, t: float) -> dict[str, Any]:
    opened, choices = stream.opened, stream.choices
    starts = {choice: choice.first_t for choice in choices if choice.first_t is not None}
    later_tokens = sum(max(len(choice.tokens) - choice.first_step, 0) for choice in starts)
    later_ms = sum(choice.last_t - first_t for choice, first_t in starts.items())
    return {
        "v": VERSION,
        "request_id": stream.id,
        "model": opened.model,
        "api": opened.api,
        **ending(failure),
        "finish_reason": choices[0].machine.finish_reason if choices and choices[0].finished else None,
        "started_at_ms": opened.t,
        "choices": opened.choices,
        **usage(stream),
        "tool_calls": sum(choice.machine.tool_calls for choice in choices),
        "malformed_tool_calls": sum(choice.machine.malformed_calls for choice in choices),
        "queue_ms": None if stream.accepted_t is None else _ms(stream.accepted_t - opened.t),
        "ttft_ms": _ms(min(starts.values()) - opened.t) if starts else None,
        "duration_ms": _ms(t - opened.t),
        "itl_mean_ms": _ms(later_ms / later_tokens) if later_tokens else None,
        "itl_max_ms": _ms(max(choice.longest_gap for choice in starts)) if later_tokens else None,
        "jailed_ms": _ms(sum(choice.jailed_ms for choice in choices)),
        "attempts": stream.attempt + 1,
        "engine": stream.engine,
        "key_name": opened.key_name,
        "user": opened.user,
        "x_request_id": opened.x_request_id,
        "traceparent": opened.traceparent,
        "replayed": opened.replayed,
        "service_tier": "batch" if opened.queued else "default",
        "batch_id": opened.batch_id,
        "custom_id": opened.custom_id,
        "model_version": stream.model_version,
    }


def ending(failure: Failure | None) -> dict[str, str | None]:
    """Return the fields of a metrics record that say how its stream ended."""
    if failure is None:
        return {"status": "completed", "error_code": None}
    return {"status": "cancelled" if failure.code == CANCELLED else "failed", "error_code": failure.code}


def _ms(span: float) -> float:
    """Round a duration and clamp it at zero, since its ends come from different machines' clocks."""
    return round(max(span, 0.0), 3)
