"""What every API turns its requests into."""

from dataclasses import dataclass, field
from typing import Any, Literal

from tailrace_gateway.types.served_model import ServedModel
from tailrace_schemas.records.job import (
    Constraint,
    Image,
    Job,
    Parsing,
    Pooling,
    Sampling,
    ThinkingLimit,
    TokenIds,
    pack_tokens,
)


@dataclass(frozen=True, slots=True)
class Queued:
    """Of an order that has waited for a dispatcher."""

    # It does not begin after this.
    expires_ms: float
    # Of a response, whose id was given out and whose start was written when it joined the queue.
    stream_id: str | None = None
    batch_id: str | None = None
    custom_id: str | None = None


@dataclass(slots=True)
class GenerationRequest:
    """A checked request, in the terms of no API."""

    api: str
    id_prefix: str
    model: ServedModel
    prompts: list[TokenIds]
    sampling: Sampling
    parsing: Parsing
    stream: bool
    n: int = 1
    # False if `sampling.max_tokens` is only a default.
    has_max_tokens: bool = True
    constraint: Constraint | None = None
    thinking: ThinkingLimit | None = None
    images: list[Image] = field(default_factory=list)
    prompt_logprobs: int | None = None
    stops_after: Literal["measuring", "prompt_logprobs"] | None = None
    pooling: Pooling | None = None
    # Its clean events must tell which tokens wrote them.
    lists_tokens: bool = False
    engine_options: dict[str, Any] = field(default_factory=dict)
    priority: int = 0
    cache_salt: str | None = None
    # The request goes only to an engine that has these features.
    required_features: list[str] = field(default_factory=list)
    # Features to add to those, if an engine has them.
    preferred_features: list[str] = field(default_factory=list)
    # Every pipeline worker must have these features.
    pipeline_features: list[str] = field(default_factory=list)
    user: str | None = None
    # Further names that the request gives its user. Only `user` goes into the metrics record.
    other_users: list[str] = field(default_factory=list)
    # The caller's own name for it, where the transport carries none.
    request_id: str | None = None
    # The same for every turn of one conversation, so that they reach one engine and its prefix cache.
    # Without it, the start of the prompt serves.
    conversation: str | None = None
    # JSON that comes back to the renderer as `Head.view`, on whichever gateway renders the stream.
    view: dict[str, Any] = field(default_factory=dict)
    # Keep it, with the JSON in `context`, for later lookups.
    store: bool = False
    context: dict[str, Any] = field(default_factory=dict)
    # Keep it, go on without the client, and answer as soon as the log holds it.
    background: bool = False
    # Keep it, number its SSE events, and go on without the client.
    resumable: bool = False
    # Keep it, go on without the dispatcher, and yield to interactive work.
    queued: Queued | None = None
    # For `offload`: that of the body and the history that it was made from.
    weight: int = 0

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.n

    @property
    def is_detached(self) -> bool:
        return self.resumable or self.background or self.queued is not None

    @property
    def is_stored(self) -> bool:
        return self.is_detached or self.store

    @property
    def image_bytes(self) -> int:
        return sum(len(image.data) for image in self.images)

    def job(self) -> Job:
        return Job(
            prompts=[pack_tokens(prompt) for prompt in self.prompts],
            n=self.n,
            sampling=self.sampling,
            constraint=self.constraint,
            thinking=self.thinking,
            engine_options=self.engine_options,
            priority=self.priority,
            cache_salt=self.cache_salt,
            images=self.images,
            prompt_logprobs=self.prompt_logprobs,
            stops_after=self.stops_after,
            pooling=self.pooling,
        )
