"""Stored streams, as the database holds them."""

from typing import Any, TypeAlias

from pydantic import Field

from tailrace_schemas.base import Model, Record

# A run is one event, or several events of one choice and kind: their joined text, and the length of each.
Run: TypeAlias = tuple[int, str, Any] | tuple[int, str, str, list[int]]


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
    """What a gateway stores of a stream before the client learns the id."""

    head: Head
    deadline: float
    key_name: str | None = None
    resumable: bool = Field(default=False, description="The request had `Tailrace-Resumable`.")
    background: bool = False
    has_turn: bool = Field(default=False, description="It is a stored response, which others may continue.")
    queued: dict[str, Any] | None = Field(
        default=None, description="The request, without its input, of a response that awaits a dispatcher."
    )
    is_run: bool = Field(
        default=False, description="It is a response of several steps, and no stream itself."
    )
    input_hits: dict[str, int] = Field(default={}, description="What input rules found in that request.")
