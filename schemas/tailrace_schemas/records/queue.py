"""The `queue` and `model-names` topics: waiting work, and how far it has got. Both are compacted."""

from typing import Literal

from pydantic import Field

from tailrace_schemas.base import Record
from tailrace_schemas.records.snapshots import Bookmark

OWNER_KEY = "owner"
ENTRIES, CLAIMS, PROGRESS = "order/", "claim/", "progress/"


class Owner(Record):
    """A dispatcher has taken the lane over. Whoever had it before starts nothing from here on."""

    token: str


class QueueEntry(Record):
    """A batch or a background response that has not ended. Its key is `order/ID`."""

    kind: Literal["batch", "response"]
    id: str
    key_name: str | None
    allowed_models: list[str] | None = Field(default=None, description="Its key's, when it was ordered.")
    model: str = Field(default="", description="Of a response.")
    expires: float = Field(description="What has not started by then never does.")
    cancelled: bool = False
    erased: bool = Field(default=False, description="Of a batch: it stops, and all that it made is removed.")
    x_request_id: str | None = None
    traceparent: str | None = None


class Claim(Record):
    """Written before a request's stream is started. Its key is `claim/REQUEST/STREAM`."""

    opens_by: float = Field(description="If the stream is not open by then, it never will be.")


class Progress(Record):
    """Of a batch, or a partition of submissions. Its key is `progress/SOURCE`."""

    number: int = Field(default=0, description="Grows with each. The highest counts.")
    floor: int = Field(default=0, description="The lines or offsets below it have their results.")
    done: str = Field(default="", description="So do these from there on: a bitmap, with zlib, in base 64.")
    last_read: Bookmark | None = Field(default=None, description="Of submissions.")
    parts: list[str] = Field(default=[], description="The objects that hold a batch's results so far.")
    counts: dict[str, int] = Field(default={}, description="A batch's results by kind, and their tokens.")
    times: dict[str, int] = Field(default={}, description="When a batch reached each stage, in seconds.")


class ServedName(Record):
    """An engine has served the model name that is its key."""
