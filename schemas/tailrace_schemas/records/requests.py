"""The `requests` topic. A record's key is the id of the engine that it is for."""

from typing import Literal

from pydantic import Field

from tailrace_schemas.base import Model, Record
from tailrace_schemas.records.job import Job
from tailrace_schemas.records.tokens import HandOver, Opened, Pointer


class PromptPrefix(Model):
    """The prompt begins with part of an earlier request's, which may have a prefix of its own."""

    id: str = Field(description="The earlier request's stream.")
    offset: int = Field(description="The offset of its record, in the same lane.")
    tokens: int = Field(ge=0, description="How many tokens of its whole prompt come before `job.prompts[0]`.")


class Generate(Record):
    """Attempt 0 of a stream, from a gateway."""

    type: Literal["generate"] = "generate"
    opened: Opened
    job: Job
    start_by: float | None = Field(
        default=None,
        description="An engine fails the request after this time, as its client has had an error by then.",
    )
    prefix: PromptPrefix | None = None
    may_be_prefix: bool = Field(default=False, description="A later request may name this one.")


class Retry(Record):
    """A later attempt, from the pipeline. The engine reads the job from the original request's record."""

    type: Literal["retry"] = "retry"
    id: str
    attempt: int
    request: Pointer
    generated: dict[int, str] = Field(description="The packed tokens so far of each unfinished choice.")
    isolated_tokens: int = Field(default=0, description="New tokens to generate in isolation.")
    isolate_alone: bool = Field(default=False, description="Whether its group has crashed an engine.")
    hand_over: HandOver | None = None


class Abort(Record):
    """Stops one choice, or all, of every attempt up to `attempt`."""

    type: Literal["abort"] = "abort"
    id: str
    attempt: int
    choice: int | None = None


class Probe(Record):
    """Asks about a quiet attempt. An engine that is not running it fails it with `events_lost`."""

    type: Literal["probe"] = "probe"
    id: str
    attempt: int
