"""The `metrics` topic: one flat record per request, keyed by `request_id`, with no prompt or output."""

from typing import Literal

from pydantic import Field

from tailrace_schemas.base import Record


class RequestMetrics(Record):
    """A record repeated after a crash is identical, so readers dedupe by `request_id`."""

    request_id: str = Field(description="The id that the client got.")
    model: str
    api: str = Field(
        description="`chat`, `completions`, `responses`, `messages`, `count_tokens`, `embeddings`, `rerank`, "
        "`score`, `classify` or `moderations`."
    )
    status: Literal["completed", "cancelled", "failed"]
    finish_reason: str | None = Field(description="The first choice's reason; null if it did not finish.")
    error_code: str | None = Field(description="Why the request failed or was cancelled.")
    started_at_ms: float = Field(description="When the gateway got the request, in ms since 1970.")
    choices: int
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    reasoning_tokens: int
    tool_calls: int
    malformed_tool_calls: int = Field(
        description="Calls that were broken, cut off, or parsed despite a misspelling."
    )
    queue_ms: float | None = Field(
        description="Time from the start until the request had an engine's slot, or ended without one. "
        "Null if no engine accepted it."
    )
    ttft_ms: float | None = Field(description="Time from the start until the engine's first token.")
    duration_ms: float
    itl_mean_ms: float | None = Field(description="Mean time per token after a choice's first step.")
    itl_max_ms: float | None = Field(description="The longest pause between two steps of a choice.")
    jailed_ms: float = Field(description="Time during which the jail held text back, over all choices.")
    attempts: int = Field(description="1, plus its moves. A prefill engine's hand-over is not counted.")
    engine: str | None = Field(description="The engine of the last attempt.")
    key_name: str | None
    user: str | None
    x_request_id: str | None
    traceparent: str | None
    replayed: bool = Field(description="The stream replays a recording, and should not be billed.")
    service_tier: Literal["default", "batch"] = Field(
        default="default", description="`batch` if the request was queued."
    )
    batch_id: str | None = None
    custom_id: str | None = Field(default=None, description="A batch line's or submission's `custom_id`.")
    response_id: str | None = Field(default=None, description="The response of which this is one turn.")
    model_version: str | None = Field(default=None, description="The model version that ran the request.")
    prefill_engine: str | None = Field(default=None, description="The engine that handed the stream over.")
    guard_hits: dict[str, int] = Field(default={}, description="Matches in the input and output, by rule.")
    key_id: str | None = Field(default=None, description="The id of its API key, if that is in the database.")
    cost: float | None = Field(
        default=None,
        description="At the price when it began. Null without a price, and 0 if no engine accepted it.",
    )
    error_message: str | None = Field(default=None, description="The error's message, with nothing quoted.")
    route: str | None = Field(default=None, description="The route that chose `model`.")
    mirror_of: str | None = Field(default=None, description="The request that it mirrors. Do not bill it.")
    calls_digest: str | None = Field(
        default=None,
        description="A request and its mirror have the same digest if they made equal tool calls.",
    )
