"""OpenAI's admin API for projects, which are Tailrace's teams."""

from typing import Annotated, Literal, TypeAlias

from pydantic import BaseModel, ConfigDict, Field

from tailrace_schemas.api.base import MAX_INT32, Body, Reply

Name: TypeAlias = Annotated[str, Field(min_length=1, max_length=256, pattern=r"^[^\x00-\x1f\x7f]+$")]
Limit: TypeAlias = Annotated[int, Field(ge=1, le=1 << 53)]
Lifetime: TypeAlias = Annotated[int, Field(ge=1, le=MAX_INT32, description="Seconds until the key expires.")]


class TeamSettings(BaseModel):
    """What a team may use. Each limit is optional."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    max_concurrent_requests: int | None = Field(default=None, ge=1)
    max_concurrent_choices: int | None = Field(default=None, ge=1)
    tokens_per_minute: int | None = Field(default=None, ge=1)
    requests_per_minute: int | None = Field(default=None, ge=1)
    tokens_per_month: Limit | None = Field(default=None, description="A budget of prompt and output tokens.")
    weight: float = Field(default=1, ge=0.001, le=1_000_000, description="Its share of a busy engine.")
    models: list[str] | None = Field(default=None, description="It sees only these models.")
    denied_models: list[str] = Field(default=[], description="It sees none of these models.")
    cache_group: str | None = Field(default=None, min_length=1, description="Teams that share prefix caches.")


class ProjectUpdate(Body):
    name: Name | None = Field(default=None, description="A team cannot be renamed.")
    settings: TeamSettings | None = Field(
        default=None, description="Those that are named change; null removes one."
    )
    external_key_id: None = None


class ProjectRequest(ProjectUpdate):
    name: str = Field(min_length=1, max_length=64, description="The team's name, and the project's id.")


class ListQuery(BaseModel):
    after: str | None = Field(default=None, description="The `last_id` of the page before.")
    limit: int = Field(default=20, ge=1, le=1000)


class ProjectsQuery(ListQuery):
    include_archived: bool = False


class KeysQuery(ListQuery):
    status: Literal["active", "inactive", "all"] = Field(
        default="all", description="An expired key is inactive."
    )


class BudgetState(Reply):
    """This month's budget, in UTC. A limit that is not set is null."""

    tokens: int | None
    cost: float | None
    spent_tokens: int
    spent_cost: float
    is_spent: bool


class Project(Reply):
    id: str
    object: Literal["organization.project"]
    name: str
    created_at: int
    archived_at: int | None
    status: Literal["active", "archived"]
    source: Literal["database", "file"] = Field(
        description="A `file` team comes from --api-keys-file or --api-key."
    )
    can_log_in: bool
    settings: TeamSettings
    budget: BudgetState


class KeyRequest(Body):
    name: Name | None = Field(default=None, description="A label for the key.")
    expires_in_seconds: Lifetime | None = Field(
        default=None, description="Counted from now. Without it, a new key never expires."
    )
    scopes: None = None
    spend_limit: None = None


class ServiceAccountRequest(KeyRequest):
    name: Name = Field(description="A label for the account and for its first key.")
    create_service_account_only: bool | None = Field(default=None, description="With true, no key is made.")


class ServiceAccountUpdate(Body):
    name: Name | None = Field(default=None, description="The account's new label.")
    role: Literal["member"] | None = Field(default=None, description="There is only one role.")


class NewKey(Reply):
    id: str
    object: Literal["organization.project.service_account.api_key"]
    name: str
    value: str = Field(description="The secret. It is shown only this once.")
    created_at: int
    expires_at: int | None


class ServiceAccount(Reply):
    id: str
    object: Literal["organization.project.service_account"]
    name: str
    role: Literal["member"]
    created_at: int
    api_key: NewKey | None = None


class KeyOwner(Reply):
    type: Literal["service_account"]
    service_account: ServiceAccount


class ApiKey(Reply):
    id: str
    object: Literal["organization.project.api_key"]
    name: str
    redacted_value: str
    created_at: int
    expires_at: int | None
    owner: KeyOwner
    owner_project_access: Literal["active"]
    status: Literal["active", "inactive"]


class RateLimitUpdate(Body):
    max_requests_per_1_minute: Limit | None = Field(default=None, description=f"{MAX_INT32} means no limit.")
    max_tokens_per_1_minute: Limit | None = Field(default=None, description=f"{MAX_INT32} means no limit.")
    batch_1_day_max_input_tokens: None = None
    max_audio_megabytes_per_1_minute: None = None
    max_images_per_1_minute: None = None
    max_requests_per_1_day: None = None


class RateLimit(Reply):
    id: str
    object: Literal["project.rate_limit"]
    model: Literal["*"]
    max_requests_per_1_minute: int
    max_tokens_per_1_minute: int


class ModelPermissionsUpdate(Body):
    mode: Literal["allow_list", "deny_list"] = Field(
        description="Whether the team sees only these, or all others."
    )
    model_ids: list[Name] = Field(max_length=1000, description="The names of the models.")


class ModelPermissions(Reply):
    object: Literal["project.model_permissions"]
    mode: Literal["allow_list", "deny_list"]
    model_ids: list[str]


class SpendLimitUpdate(Body):
    threshold_amount: int = Field(ge=0, le=1 << 53, description="The monthly budget, in cents.")
    currency: Literal["USD"] = Field(default="USD", description="There is only one currency.")
    interval: Literal["month"] = Field(default="month", description="A calendar month, in UTC.")
    notification_channel: None = None


class SpendLimit(Reply):
    object: Literal["project.spend_limit"]
    threshold_amount: int
    currency: Literal["USD"]
    interval: Literal["month"]
    enforcement: dict[str, str]


class Removed(Reply):
    id: str
    object: str
    deleted: Literal[True]


class Listing(Reply):
    object: Literal["list"]
    first_id: str | None
    last_id: str | None
    has_more: bool


class ProjectList(Listing):
    data: list[Project]


class ServiceAccountList(Listing):
    data: list[ServiceAccount]


class ApiKeyList(Listing):
    data: list[ApiKey]


class RateLimitList(Listing):
    data: list[RateLimit]


class OwnTeam(Reply):
    team: Project | None = Field(description="It is null on a gateway without keys.")
    api_keys: list[ApiKey]
