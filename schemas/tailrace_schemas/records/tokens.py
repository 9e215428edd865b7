"""The `tokens` topic: one ordered log of everything that decides a stream's fate."""

from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

from pydantic import Field

from tailrace_schemas.base import Model, Record
from tailrace_schemas.records.guards import Guarding
from tailrace_schemas.records.job import Parsing
from tailrace_schemas.records.prices import Price

# The sampled token's logprob, then [token id, logprob] of the likeliest ones.
TokenLogprobs: TypeAlias = tuple[float, list[tuple[int, float]]]
# Stream id, attempt, choice, position of the first token, token ids, and their logprobs if asked for.
Row: TypeAlias = (
    tuple[str, int, int, int, list[int]] | tuple[str, int, int, int, list[int], list[TokenLogprobs]]
)
# Each tuple is an id, logprob and rank: first the prompt token's, then its likeliest alternatives'.
PromptRow: TypeAlias = list[tuple[int, float, int]]


class StepRow(NamedTuple):
    """A `Row` with names. Loops that run for every token index the row instead."""

    id: str
    attempt: int
    choice: int
    position: int
    tokens: list[int]
    logprobs: list[TokenLogprobs] | None = None


class Entry(Model):
    t: float = Field(description="The writer's clock, in milliseconds since 1970.")


class StreamEntry(Entry):
    id: str


class Pointer(Model):
    lane: int
    offset: int


class Failure(Model):
    code: str
    message: str
    status: int = Field(default=500, description="The HTTP status, if the answer has not begun.")
    param: str | None = None


NOT_STARTED = Failure(
    code="not_started",
    message="The request did not start in time: Kafka, the pipeline or the engine is down.",
    status=503,
)
# The reason of a `cancelled` entry that no client asked for.
GATEWAY_LOST = "gateway_lost"
RECORDS_LOST = Failure(code="events_lost", message="Kafka has lost part of this stream.")
# An `abandoned` entry ends its stream with this error, and with no metrics record.
ABANDONED = Failure(code="abandoned", message="The stream was given up before it was opened.", status=503)
# A stream that gets one of these errors before it has begun was refused, and has no metrics record.
BUDGET_SPENT = Failure(
    code="insufficient_quota", message="This team has spent its budget for the month.", status=429
)
PROMPT_OVER_BUDGET = BUDGET_SPENT.model_copy(
    update={"message": "What is left of this team's budget for the month does not cover the prompt."}
)
BUDGET_UNAVAILABLE = Failure(
    code="budget_unavailable",
    message="The team's budget cannot be checked while the database is unavailable; try again.",
    status=503,
)
BUDGET_REFUSALS = (BUDGET_SPENT.code, BUDGET_UNAVAILABLE.code)
# The `tokens` of a `granted` entry that does not even pay for the prompt.
NOTHING_GRANTED = -1


class Opened(StreamEntry):
    """Starts a stream. Engine and gateway may both write it; the first counts. `t` is its start time."""

    type: Literal["opened"] = "opened"
    api: str
    model: str
    model_hash: str
    choices: int = Field(default=1, ge=1, le=4096)
    prompt_tokens: int
    parsing: Parsing = Parsing()
    needs: list[str] = Field(
        default=[], description="Features that an engine's heartbeat must list to get this stream."
    )
    deadline: float
    engine: str | None = Field(default=None, description="Attempt 0's engine; null in a replay.")
    decode_engine: str | None = Field(
        default=None, description="`engine` only reads the prompt, and hands the stream over to this one."
    )
    gateway: str | None = None
    request: Pointer | None = Field(default=None, description="The job's position in `requests`.")
    detached: bool = Field(default=False, description="The stream outlives its client and its gateway.")
    keep: bool = Field(default=False, description="The stream is stored, so it can be read again.")
    lists_tokens: bool = Field(default=False, description="Events list token ids, even without logprobs.")
    view: dict[str, bool] = Field(
        default_factory=dict, description="The API's switches that are on, for replay."
    )
    key_name: str | None = None
    user: str | None = None
    other_users: list[str] = Field(default=[], description="Further names that the request gave its user.")
    earlier_users: list[str] = Field(default=[], description="Digests of the users whose turns it continues.")
    x_request_id: str | None = None
    traceparent: str | None = None
    replayed: bool = False
    weight: float = Field(default=1, gt=0, description="The API key's share of a busy engine.")
    queued: bool = Field(
        default=False, description="The stream yields to others, and waits for an engine until its deadline."
    )
    timeout_s: float | None = Field(default=None, description="A time limit from the stream's acceptance.")
    renewed: float | None = Field(
        default=None, description="When the stream left the queue, if its id was issued before that."
    )
    failure: Failure | None = Field(default=None, description="The error of a stream that never ran.")
    batch_id: str | None = None
    custom_id: str | None = None
    response_id: str | None = Field(default=None, description="The response of which this is one turn.")
    model_version: str | None = Field(default=None, description="The model version of `engine`.")
    span: str | None = Field(default=None, description="The gateway's span, as a `traceparent`.")
    confirms_delivery: bool = Field(
        default=False, description="A completed stream's metrics record waits for the gateway's last entry."
    )
    parser_fingerprint: str | None = Field(
        default=None, description="A worker whose parsers have another fingerprint fails the stream."
    )
    guarding: Guarding | None = None
    key_id: str | None = Field(default=None, description="The id of its API key, if that is in the database.")
    price: Price | None = None
    budgeted: bool = Field(default=False, description="Its engine's output counts only once it is granted.")
    route: str | None = Field(default=None, description="The route that chose `model`.")
    keeps_version: bool = Field(default=False, description="It may not even begin on another version.")
    mirror_of: str | None = Field(default=None, description="The stream of which this one is a copy.")
    calls_salt: str | None = Field(
        default=None, description="The key of the metrics record's `calls_digest`."
    )

    @property
    def rules_hash(self) -> str | None:
        return self.guarding.rules_hash if self.guarding else None


class Accepted(StreamEntry):
    """The attempt's engine has checked the job, and has begun unless the attempt `waits`."""

    type: Literal["accepted"] = "accepted"
    attempt: int
    engine: str | None = None
    model_version: str | None = Field(default=None, description="The stream stays on this version.")
    waits: bool = Field(default=False, description="It has no slot yet. Another entry says when it gets one.")


class Cached(StreamEntry):
    """The engine found part of a choice's prompt in its cache."""

    type: Literal["cached"] = "cached"
    attempt: int
    prompt: int = Field(description="The index of the prompt.")
    tokens: int


class Measured(StreamEntry):
    """The prompt's length with its images, which only an engine can tell."""

    type: Literal["measured"] = "measured"
    attempt: int
    prompt_tokens: int


class PromptLogprobs(StreamEntry):
    """The logprobs of a choice's prompt. This entry comes before the choice's first token."""

    type: Literal["prompt_logprobs"] = "prompt_logprobs"
    attempt: int
    choice: int
    first_token: int = Field(description="The prompt's first token, which has no logprob.")
    rows: list[PromptRow]


class Pooled(StreamEntry):
    """A choice's embedding or score, which also ends it."""

    type: Literal["pooled"] = "pooled"
    attempt: int
    choice: int
    values: str = Field(description="Little-endian float32, in base 64.")


class Step(Entry):
    """The new tokens of one engine step."""

    type: Literal["step"] = "step"
    engine: str | None
    rows: list[Row] = Field(
        description="Stream id, attempt, choice, position of the first token, token ids, and any logprobs."
    )


class Ended(StreamEntry):
    """The engine finished a choice after `position` tokens."""

    type: Literal["ended"] = "ended"
    attempt: int
    choice: int
    position: int
    reason: Literal["stop", "length"]


class Failed(StreamEntry):
    """Ends the stream with an error. One that names an attempt counts only while that attempt is current.

    A gateway's also has `events_sent`, the most events that its client got. If it lies behind the stream's
    end, the metrics record still says what the client was told.
    """

    type: Literal["failed"] = "failed"
    attempt: int | None = None
    error: Failure


class Cancelled(StreamEntry):
    """Ends the stream as cancelled. A gateway's also has `events_sent`, as in `Failed`."""

    type: Literal["cancelled"] = "cancelled"
    reason: str


class HandOver(Model):
    """Tells a decode engine where to fetch a prompt's cache. It serves for one attempt."""

    kv_transfer_params: dict[str, Any] = Field(description="As the prefill engine's back end gave them.")
    expires: float = Field(description="After this time, the cache's memory may hold another prompt.")


class Fenced(StreamEntry):
    """Fences `attempt`, so that its later entries are ignored, and gives the next attempt to `engine`."""

    type: Literal["fenced"] = "fenced"
    attempt: int
    engine: str
    reason: Literal["died", "left", "gap", "prefilled"]
    hand_over: HandOver | None = Field(default=None, description="Set by a prefill engine, in its own fence.")
    isolated_tokens: int = Field(default=0, description="Tokens for which the next attempt is isolated.")


class Isolation(StreamEntry):
    """The attempt begins or ends its isolation. If its engine dies in between, it or its group is blamed."""

    type: Literal["isolation"] = "isolation"
    attempt: int
    phase: Literal["began", "began_in_group", "passed"]


class Judged(StreamEntry):
    """Answers a stage's question. The first entry for a question counts."""

    type: Literal["verdict"] = "verdict"
    choice: int
    rule: str
    number: int
    checksum: int = Field(description="CRC-32 of the question, as JSON.")
    answer: Any = None
    error: str | None = Field(default=None, description="Why there is no answer.")


class Granted(StreamEntry):
    """The team's budget pays for the prompt and for `tokens` of output in all. A lower grant is ignored."""

    type: Literal["granted"] = "granted"
    tokens: int = Field(description="-1 does not even pay for the prompt.")
    is_last: bool = Field(default=False, description="If more output waits, the stream ends with `length`.")
    error: Failure | None = Field(default=None, description="It then ends with this error instead.")


class Abandoned(StreamEntry):
    """A dispatcher claimed this id and may not have started it. Unless it is open already, it never opens."""

    type: Literal["abandoned"] = "abandoned"


class Delivered(StreamEntry):
    """The gateway has sent its client no error other than the stream's own, and will send none."""

    type: Literal["delivered"] = "delivered"
    is_presumed: bool = Field(default=False, description="A worker wrote this, as the gateway never did.")


class Watched(StreamEntry):
    """A gateway asks for a stored stream's events, from the first one on, in its own `clean` lane."""

    type: Literal["watched"] = "watched"
    lane: int = Field(ge=0)


AnyEntry: TypeAlias = Annotated[
    Opened
    | Accepted
    | Measured
    | Cached
    | PromptLogprobs
    | Pooled
    | Step
    | Ended
    | Failed
    | Cancelled
    | Fenced
    | Isolation
    | Judged
    | Granted
    | Delivered
    | Abandoned
    | Watched,
    Field(discriminator="type"),
]


class TokensFrame(Record):
    entries: list[AnyEntry]
