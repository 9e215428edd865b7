"""The `queue` and `model-names` topics: waiting work, and how far it has got. Both are compacted."""

from typing import Literal

from pydantic import Field

from tailrace_schemas.base import Record
from tailrace_schemas.records.snapshots import Bookmark

OWNER_KEY = "owner"
ENTRIES, CLAIMS, PROGRESS = "order/", "claim/", "progress/"


class Owner(Record):
    """A dispatcher has taken the lane over. The previous owner starts no stream after this record."""

    token: str


class QueueEntry(Record):
    """A batch or a background response that has not ended. Its key is `order/ID`."""

    kind: Literal["batch", "response"]
    id: str
    key_name: str | None
    allowed_models: list[str] | None = Field(default=None, description="The key's models at submission.")
    model: str = Field(default="", description="A background response's model.")
    expires: float = Field(description="The time after which no request of this entry starts.")
    cancelled: bool = False
    erased: bool = Field(default=False, description="The batch must stop, and its output be removed.")
    x_request_id: str | None = None
    traceparent: str | None = None


class Claim(Record):
    """A record written before a request's stream is started. Its key is `claim/REQUEST/STREAM`."""

    opens_by: float = Field(description="The time after which the stream can never open.")


class Progress(Record):
    """The progress of a batch, or of a partition of submissions. Its key is `progress/SOURCE`."""

    number: int = Field(default=0, description="The record's sequence number. The highest counts.")
    floor: int = Field(default=0, description="All lines or offsets below this have their results.")
    done: str = Field(default="", description="A bitmap of finished items from `floor` on (zlib, base 64).")
    last_read: Bookmark | None = Field(default=None, description="The last submission that was read.")
    parts: list[str] = Field(default=[], description="The objects that hold a batch's results so far.")
    counts: dict[str, int] = Field(default={}, description="A batch's results by kind, and their tokens.")
    times: dict[str, int] = Field(default={}, description="When a batch reached each stage, in seconds.")


class ServedName(Record):
    """A record that some engine has served a model name. The name is the record's key."""
