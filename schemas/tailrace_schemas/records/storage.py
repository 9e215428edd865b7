"""The objects under `--files-url` that describe files and batches. Times are seconds since 1970."""

from typing import Literal

from pydantic import Field

from tailrace_schemas.base import Model, Record


class StoredFile(Record):
    id: str
    bytes: int
    filename: str
    purpose: str
    created_at: int
    expires_at: int


class StoredBatch(Record):
    """What was asked. It never changes."""

    id: str
    api: Literal["openai", "anthropic"]
    endpoint: str
    created_at: int
    expires_at: int = Field(description="What has not begun by then never does.")
    kept_until: int
    input_file_id: str | None = None
    requests: int = Field(default=0, description="Where they came with the request.")
    metadata: dict[str, str] | None = None
    output_lifetime_s: int


class LineError(Model):
    code: str
    message: str
    line: int | None = None
    param: str | None = None


class BatchState(Record):
    """Written by the batch's dispatcher: as `state` while it runs, and as `end` once."""

    times: dict[str, int] = Field(default={}, description="When it reached each status.")
    counts: dict[str, int] = Field(default={}, description="`total`, the results by kind, and their tokens.")
    errors: list[LineError] = Field(default=[], description="Why it failed.")
    output_file_id: str | None = None
    error_file_id: str | None = None


class BatchStreams(Record):
    """Some of the streams that were started for a batch. They are deleted with it."""

    ids: list[str]


class Cancellation(Record):
    at: int


class Expiry(Record):
    id: str
    listed_at: str = Field(description="The path of its entry in a listing.")
