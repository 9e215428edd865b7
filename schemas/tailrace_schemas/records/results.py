"""The `results` topic: kept streams. Keys are `<id>/start`, `/begun`, `/result` and `/deleted`."""

from typing import Any, Literal

from pydantic import Field

from tailrace_schemas.base import Model, Record


class Head(Model):
    """With the clean events, all that an API needs to render a stream."""

    id: str
    api: str
    model: str
    created: int = Field(description="Seconds since 1970.")
    prompt_tokens: int
    choices: int = 1
    view: dict[str, Any] = Field(default={}, description="The API's own options and echoed fields.")


class Start(Record):
    """Written by the gateway before the client learns the id."""

    head: Head
    deadline: float
    key_name: str | None = None
    users: list[str] = Field(default=[], description="Every name that the request gave its user.")
    resumable: bool = Field(default=False, description="It came with `Tailrace-Resumable`.")
    background: bool = False
    context: dict[str, Any] = Field(default={}, description="What the API keeps, such as the input items.")
    queued: dict[str, Any] | None = Field(
        default=None, description="Of a response that waits for a dispatcher: its request, without the input."
    )


class Begun(Record):
    """Written by the pipeline when an engine has begun a response that was queued."""


class Result(Record):
    """Written by the pipeline before the stream's last clean event."""

    events: list[tuple[int, str, Any]] = Field(
        min_length=1, description="Choice, kind and payload, in sequence."
    )


class Deleted(Record):
    """Hides the stream, kept or not, from the APIs and the commands."""


def result_key(stream_id: str, part: Literal["start", "begun", "result", "deleted"]) -> bytes:
    return f"{stream_id}/{part}".encode()
