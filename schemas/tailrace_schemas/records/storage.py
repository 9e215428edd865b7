"""Files and batches, as the database describes them. Times are seconds since 1970."""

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
    """A batch as it was submitted. It never changes."""

    id: str
    api: Literal["openai", "anthropic"]
    endpoint: str
    created_at: int
    expires_at: int = Field(description="The time after which no request of the batch starts.")
    kept_until: int
    input_file_id: str | None = None
    requests: int = Field(default=0, description="The number of requests, if they were sent inline.")
    metadata: dict[str, str] | None = None
    output_lifetime_s: int


class LineError(Model):
    code: str
    message: str
    line: int | None = None
    param: str | None = None


class BatchState(Record):
    """A batch's status, which its dispatcher keeps up to date."""

    times: dict[str, int] = Field(default={}, description="When the batch reached each status.")
    counts: dict[str, int] = Field(default={}, description="`total`, the results by kind, and their tokens.")
    errors: list[LineError] = Field(default=[], description="Why the batch failed.")
    output_file_id: str | None = None
    error_file_id: str | None = None
