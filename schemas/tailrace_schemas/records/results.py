"""The `results` topic: stored streams. Keys are `<id>/start`, `/begun`, `/result` and `/deleted`."""

from typing import Any, Literal

from pydantic import Field

from tailrace_schemas.base import Model, Record


class Head(Model):
    """The fields that an API needs, besides the clean events, to render a stream."""

    id: str
    api: str
    model: str
    created: int = Field(description="Seconds since 1970.")
    prompt_tokens: int
    choices: int = 1
    view: dict[str, Any] = Field(default={}, description="The API's own options and echoed fields.")


class Start(Record):
    """A stored stream's first record, which the gateway writes before the client learns the id."""

    head: Head
    deadline: float
    key_name: str | None = None
    users: list[str] = Field(default=[], description="Every name that the request gave its user.")
    resumable: bool = Field(default=False, description="The request had `Tailrace-Resumable`.")
    background: bool = False
    context: dict[str, Any] = Field(default={}, description="Data that the API stores, such as input items.")
    queued: dict[str, Any] | None = Field(
        default=None, description="The request, without its input, of a response that awaits a dispatcher."
    )


class Begun(Record):
    """The pipeline writes this when an engine has begun a response that was queued."""


class Result(Record):
    """A stored stream's events. The pipeline writes them before the stream's last clean event."""

    events: list[tuple[int, str, Any]] = Field(
        min_length=1, description="Choice, kind and payload, in sequence."
    )


class Deleted(Record):
    """A marker that hides a stream, stored or not, from the APIs and the commands."""


def result_key(stream_id: str, part: Literal["start", "begun", "result", "deleted"]) -> bytes:
    return f"{stream_id}/{part}".encode()
