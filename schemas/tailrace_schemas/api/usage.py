"""Usage, costs and the list of requests, as an operator or a team asks for them."""

from datetime import UTC, datetime
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import AfterValidator, BaseModel, Field

from tailrace_schemas.api.base import Reply
from tailrace_schemas.api.teams import Listing, ListQuery

Status: TypeAlias = Literal["waiting", "running", "completed", "cancelled", "failed", "refused"]
Seconds: TypeAlias = Annotated[int, Field(ge=0, lt=1 << 34)]
Time: TypeAlias = Annotated[datetime, AfterValidator(lambda t: t if t.tzinfo else t.replace(tzinfo=UTC))]
Names: TypeAlias = Annotated[list[str], Field(max_length=100)]
BucketWidth: TypeAlias = Literal["1m", "1h", "1d"]


class Selection(BaseModel):
    team: str | None = None
    user: str | None = None
    model: str | None = None
    since: Time | None = Field(
        default=None, description="The earliest start: seconds since 1970, or ISO 8601."
    )
    until: Time | None = Field(default=None, description="Only requests that began before this time.")


class RequestsQuery(Selection, ListQuery):
    status: list[Status] = []
    limit: int = Field(default=100, ge=1, le=1000)


class RequestRow(Reply):
    id: str
    team: str | None
    user: str | None
    status: Status
    code: str | None = Field(description="The error's code.")
    message: str | None = Field(description="The error's message. What it quotes of a request is left out.")
    model: str | None
    api: str | None = Field(description="As in the metrics record. For a refusal, it is the route.")
    key_id: str | None
    batch_id: str | None
    is_batch: bool
    x_request_id: str | None
    requests: int = Field(description="This is above 1 for a row that stands for a flood of like refusals.")
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    cost: float | None
    started_at_ms: int
    ttft_ms: float | None
    duration_ms: float | None


class RequestList(Listing):
    data: list[RequestRow]


class Cancellation(Reply):
    id: str
    team: str | None
    status: str = Field(description="`cancelling` until it has ended, and then how it ended.")


class TotalsQuery(Selection):
    bucket_width: BucketWidth | None = Field(default=None, description="Without it, there is one bucket.")
    group_by: list[Literal["team", "model", "user", "key_id", "is_batch"]] = []


class Total(Reply, extra="allow"):
    """The sums for one bucket and group. It also has each field of `group_by`."""

    start_time: int | None
    requests: int
    failed: int
    unpriced: int = Field(description="The requests whose model had no price.")
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    cost: float


class Totals(Reply):
    data: list[Total]


class Waiting(Reply):
    team: str | None
    model: str | None
    running: int
    waiting: int = Field(description="Requests that have an id, and no token yet.")
    queued: int = Field(description="Unfinished batch lines, submissions and background responses.")
    why: Literal["no_key", "budget_spent", "no_dispatcher", "no_engine", "rate_limit", "engines_busy"] | None


class RunningBatch(Reply):
    id: str
    team: str | None
    created_at: int
    requests: int
    done: int
    is_cancelling: bool


class QueueState(Reply):
    data: list[Waiting]
    batches: list[RunningBatch]


class AuditEntry(Reply):
    id: str
    at_ms: int
    action: str = Field(description="The method and the path.")
    details: dict[str, Any]


class AuditLog(Listing):
    data: list[AuditEntry]


class _BucketsQuery(BaseModel):
    start_time: Seconds
    end_time: Seconds | None = None
    bucket_width: BucketWidth = "1d"
    limit: int | None = Field(default=None, ge=1, le=1440, description="The number of buckets.")
    page: Seconds | None = Field(default=None, description="The `next_page` of the page before.")
    project_ids: Names = []
    api_key_ids: Names = []


class UsageQuery(_BucketsQuery):
    models: Names = []
    user_ids: Names = []
    batch: bool | None = None
    group_by: list[Literal["project_id", "user_id", "api_key_id", "model", "batch", "service_tier"]] = []


class CostsQuery(_BucketsQuery):
    line_items: Names = Field(default=[], description="A line item is a model.")
    group_by: list[Literal["project_id", "user_id", "api_key_id", "line_item"]] = []


class Bucket(Reply):
    object: Literal["bucket"]
    start_time: int
    end_time: int
    results: list[dict[str, Any]]


class BucketPage(Reply):
    object: Literal["page"]
    data: list[Bucket]
    has_more: bool
    next_page: str | None
