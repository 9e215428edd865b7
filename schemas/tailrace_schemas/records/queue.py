"""Waiting work, and how far it has got, as the database holds them."""

from typing import Literal

from pydantic import Field

from tailrace_schemas.base import Record
from tailrace_schemas.records.snapshots import Bookmark


class QueueEntry(Record):
    """A batch or a background response that has not ended."""

    kind: Literal["batch", "response"]
    id: str
    key_name: str | None
    allowed_models: list[str] | None = Field(default=None, description="The key's models at submission.")
    model: str = Field(default="", description="A background response's model.")
    expires: float = Field(description="The time after which no request of this entry starts.")
    cancelled: bool = False
    key_id: str | None = None
    user: str | None = Field(default=None, description="The subject of the token that queued the work.")
    x_request_id: str | None = None
    traceparent: str | None = None


class Progress(Record):
    """The progress of a partition of submissions."""

    floor: int = Field(default=0, description="All offsets below this have their answers.")
    done: str = Field(default="", description="A bitmap of finished offsets from `floor` on (zlib, base 64).")
    last_read: Bookmark | None = Field(default=None, description="The last submission that was read.")
