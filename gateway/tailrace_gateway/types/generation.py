"""The generation request, into which every API converts its own requests."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from tailrace_gateway.types.caller import Caller, IdempotencyKey
from tailrace_gateway.types.served_model import ServedModel
from tailrace_schemas.records.guards import Repetition, RequestedModeration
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
    """The extra fields of a generation request that has waited for a dispatcher."""

    # The request must not begin after this time.
    expires_ms: float
    # Only a background response has this. It got its id and its row when it joined the queue.
    stream_id: str | None = None
    batch_id: str | None = None
    custom_id: str | None = None


class ItemPlace(NamedTuple):
    """Where an item is stored. The turn's id is None for a turn that has none yet."""

    turn_id: str | None
    number: int


class ConversationVersion(NamedTuple):
    id: str
    version: int


@dataclass(frozen=True, slots=True)
class NewTurn:
    """What a stored response adds to its conversation. Items are encoded as JSON."""

    input: bytes
    has_lasting_items: bool
    previous_id: str | None = None
    # This is None if the previous turn has its output already.
    previous_output: bytes | None = None
    # The first item that truncation has kept, if it has dropped any.
    first: ItemPlace | None = None
    image_bytes: int = 0
    # The turn joins this conversation, unless that has changed since it was read.
    conversation: ConversationVersion | None = None


class Origin(NamedTuple):
    """What it takes to make a generation request again, with another model's template and tokenizer."""

    prepare: Callable[[Caller], Awaitable["GenerationRequest"]]
    # Token ids mean something else to another tokenizer.
    has_token_ids: bool


@dataclass(slots=True)
class GenerationRequest:
    """A validated request that is independent of any API."""

    api: str
    id_prefix: str
    model: ServedModel
    prompts: list[TokenIds]
    sampling: Sampling
    parsing: Parsing
    stream: bool
    n: int = 1
    # This is False if `sampling.max_tokens` is only a default.
    has_max_tokens: bool = True
    constraint: Constraint | None = None
    thinking: ThinkingLimit | None = None
    images: list[Image] = field(default_factory=list)
    prompt_logprobs: int | None = None
    stops_after: Literal["measuring", "prompt_logprobs"] | None = None
    pooling: Pooling | None = None
    # Whether the clean events must list the tokens that produced them.
    lists_tokens: bool = False
    engine_options: dict[str, Any] = field(default_factory=dict)
    priority: int = 0
    cache_salt: str | None = None
    # The request goes only to an engine that has these features.
    required_features: list[str] = field(default_factory=list)
    # These features become required too, if an engine has them.
    preferred_features: list[str] = field(default_factory=list)
    repetition: Repetition | None = None
    moderation: RequestedModeration | None = None
    user: str | None = None
    # Further names that the request gives its user. Only `user` goes into the metrics record.
    other_users: list[str] = field(default_factory=list)
    # The digests of the users whose turns this request continues. Erasing one of them erases this too.
    earlier_users: frozenset[str] = frozenset()
    # The caller's own id for the request, used if the transport carries none.
    request_id: str | None = None
    # This is the same for every turn of a conversation, so that all reach one engine and its prefix cache.
    # If it is None, routing uses the start of the prompt.
    conversation: str | None = None
    # JSON that comes back to the renderer as `Head.view`, on whichever gateway renders the stream.
    view: dict[str, Any] = field(default_factory=dict)
    # Store the stream, for later lookups.
    store: bool = False
    turn: NewTurn | None = None
    # Store the stream, continue without the client, and answer as soon as the log has the request.
    background: bool = False
    # Store the stream, number its SSE events, and continue without the client.
    resumable: bool = False
    # Store the stream, continue without the dispatcher, and yield to interactive work.
    queued: Queued | None = None
    # Store the stream under this key, and continue without the client.
    idempotency_key: IdempotencyKey | None = None
    # The response of which this is one turn.
    response_id: str | None = None
    # The size for `offload`: that of the body and the history from which this request was made.
    weight: int = 0
    # A request that is to be mirrored has an origin, and its mirror has its id. Both have the salt.
    origin: Origin | None = None
    mirror_of: str | None = None
    calls_salt: str | None = None

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.n

    @property
    def echoed_tokens(self) -> int:
        """Return the size of an answer's prompts, if every choice repeats its own."""
        return self.n * sum(map(len, self.prompts))

    @property
    def is_detached(self) -> bool:
        return bool(self.resumable or self.background or self.queued or self.idempotency_key)

    @property
    def is_stored(self) -> bool:
        return self.is_detached or self.store

    @property
    def image_bytes(self) -> int:
        return sum(len(image.data) for image in self.images)

    def job(self, prefix_tokens: int = 0) -> Job:
        """Return the job, without those tokens of its prompt that an earlier request has."""
        return Job(
            prompts=[pack_tokens(prompt[prefix_tokens:]) for prompt in self.prompts],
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
