"""OpenAI's Files and Batches, and Anthropic's Message Batches."""

from typing import Annotated, Literal, TypeAlias

from pydantic import BaseModel, Field

from tailrace_schemas.api.base import WHOLE, Body, Items, JsonObject, Reply, at_most
from tailrace_schemas.records.storage import LineError

MAX_FILE_BYTES = 200 << 20
MAX_LINES = 50_000
MAX_MESSAGE_BATCH_BYTES = 256 << 20
MAX_MESSAGE_REQUESTS = 100_000
MAX_CUSTOM_ID_LENGTH = 512
Endpoint: TypeAlias = Literal[
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/embeddings",
    "/v1/rerank",
    "/v2/rerank",
    "/rerank",
    "/v1/score",
    "/score",
    "/v1/moderations",
    "/classify",
]
Lifetime: TypeAlias = Annotated[int, Field(ge=3600, le=30 * 86_400)]
_Metadata: TypeAlias = dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]]


class FileForm(BaseModel):
    file: str = Field(description="JSON Lines.", json_schema_extra={"format": "binary"})
    purpose: Literal["batch"] = Field(description="Files are taken only for batches.")
    anchor: Literal["created_at"] = Field(
        default="created_at", alias="expires_after[anchor]", description="When the file's lifetime begins."
    )
    seconds: Lifetime = Field(
        default=30 * 86_400, alias="expires_after[seconds]", description="How long the file is kept."
    )


class FileObject(Reply):
    id: str
    object: Literal["file"]
    bytes: int
    created_at: int
    expires_at: int
    filename: str
    purpose: Literal["batch", "batch_output"]
    status: Literal["processed"]


class FilesQuery(BaseModel):
    after: str | None = None
    limit: int = Field(default=10_000, ge=1, le=10_000)
    order: Literal["asc", "desc"] = "desc"
    purpose: str | None = None


class Page(Reply):
    first_id: str | None
    last_id: str | None
    has_more: bool


class FileList(Page):
    object: Literal["list"]
    data: list[FileObject]


class DeletedFile(Reply):
    id: str
    object: Literal["file"]
    deleted: bool


class ExpiresAfter(Body):
    anchor: Literal["created_at"] = "created_at"
    seconds: Annotated[Lifetime, WHOLE]


class BatchRequest(Body):
    input_file_id: str = Field(max_length=256, description="The `id` that `POST /v1/files` gave.")
    endpoint: Endpoint = Field(description="The route of every request in the file.")
    completion_window: Literal["24h"] = Field(default="24h", description="The batch expires after this time.")
    metadata: Annotated[_Metadata, at_most(16)] | None = Field(
        default=None, description="Up to 16 labels, which the batch repeats."
    )
    output_expires_after: ExpiresAfter | None = Field(
        default=None, description="How long the files of results and errors are kept."
    )


class RequestCounts(Reply):
    total: int
    completed: int
    failed: int


class BatchErrors(Reply):
    object: Literal["list"]
    data: list[LineError]


class Batch(Reply):
    id: str
    object: Literal["batch"]
    endpoint: str
    input_file_id: str
    completion_window: str
    status: Literal[
        "validating", "in_progress", "finalizing", "completed", "failed", "expired", "cancelling", "cancelled"
    ]
    created_at: int
    expires_at: int
    in_progress_at: int | None
    finalizing_at: int | None
    completed_at: int | None
    failed_at: int | None
    expired_at: int | None
    cancelling_at: int | None
    cancelled_at: int | None
    output_file_id: str | None
    error_file_id: str | None
    errors: BatchErrors | None
    request_counts: RequestCounts
    usage: JsonObject
    metadata: dict[str, str] | None


class BatchesQuery(BaseModel):
    after: str | None = None
    limit: int = Field(default=20, ge=1, le=100)


class BatchList(Page):
    object: Literal["list"]
    data: list[Batch]


class BatchedMessage(Body):
    custom_id: str = Field(min_length=1, max_length=MAX_CUSTOM_ID_LENGTH)
    params: JsonObject = Field(description="A `/v1/messages` request, validated when it is dispatched.")


class MessageBatchRequest(Body):
    requests: Annotated[Items[BatchedMessage], Field(min_length=1, max_length=MAX_MESSAGE_REQUESTS)] = Field(
        description="The requests, each with a `custom_id` that its result repeats."
    )


class MessageCounts(Reply):
    processing: int
    succeeded: int
    errored: int
    canceled: int
    expired: int


class MessageBatch(Reply):
    id: str
    type: Literal["message_batch"]
    processing_status: Literal["in_progress", "canceling", "ended"]
    request_counts: MessageCounts
    created_at: str
    expires_at: str
    ended_at: str | None
    cancel_initiated_at: str | None
    archived_at: None
    results_url: str | None


class MessageBatchesQuery(BaseModel):
    after_id: str | None = None
    before_id: str | None = None
    limit: int = Field(default=20, ge=1, le=1000)


class MessageBatchList(Page):
    data: list[MessageBatch]


class DeletedMessageBatch(Reply):
    id: str
    message_batch_id: str
    type: Literal["message_batch_deleted"]
