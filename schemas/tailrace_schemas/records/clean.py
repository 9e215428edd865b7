"""The `clean` topic: what clients are told, in the terms of no API.

| kind        | payload                   | meaning                                              |
|-------------|---------------------------|------------------------------------------------------|
| `start`     | null, or `Started`        | Always first, unless an `error` is: an engine began. |
| `prompt`    | list of `PromptToken`     | The logprobs of the choice's prompt.                 |
| `pooled`    | string                    | Its embedding or score: float32, in base 64.         |
| `text`      | string                    | Content.                                             |
| `reasoning` | string                    | Reasoning.                                           |
| `call`      | `Call`                    | A tool call begins.                                  |
| `arguments` | string                    | JSON text, added to the choice's latest call.        |
| `logprobs`  | list of `Logprob`         | Belong to the choice's next event.                   |
| `tokens`    | list of `Token`           | The same, where ids are wanted without logprobs.     |
| `jail`      | `Jail`                    | For debugging: the jail began to hold text, or let go. |
| `finish`    | `Finish`                  | The choice is complete.                              |
| `done`      | `Done`                    | Last: every choice is complete.                      |
| `error`     | `Aborted`                 | Last: the stream failed or was cancelled.            |
| `absent`    | null                      | Answers `watched`: the stream is not open.           |
"""

from typing import Any, Literal, TypeAlias

from pydantic import Field

from tailrace_schemas.base import Model, Record
from tailrace_schemas.records.tokens import Cancelled, Failed, Failure

# Choice, kind, payload. Payloads are plain JSON values, which the models below describe.
Event: TypeAlias = tuple[int, str, Any]
Part: TypeAlias = Literal["text", "reasoning", "other"]
# Id, text, logprob and rank of the token itself, and then of the likeliest others. The first has no logprob.
PromptToken: TypeAlias = list[tuple[int, str, float | None, int | None]]
TERMINAL = frozenset({"done", "error"})
UNNUMBERED = -1
CANCELLED = "cancelled"
CLIENT_DISCONNECTED = "client_disconnected"


def cancellation(reason: str) -> Failure:
    """What the `error` event of a cancelled stream says. Recordings hold these words, so they stay."""
    return Failure(code=CANCELLED, message=f"The request was cancelled ({reason}).", status=499)


class Delivery(Model):
    """A gateway adds it to the `tokens` entry with which it ends an answer. Only the console reads it."""

    events_sent: int = Field(description="The client got at most the stream's first so many events.")


class GaveUp(Failed, Delivery):
    """The client was told this error, even if the stream had ended otherwise before."""


class ClientLeft(Cancelled, Delivery):
    reason: str = CLIENT_DISCONNECTED


class Started(Model):
    prompt_tokens: int | None = Field(default=None, description="Only for a prompt with images.")
    model_version: str | None = Field(default=None, description="The version that writes the whole answer.")


class Call(Model):
    index: int
    id: str
    name: str


class Alternative(Model):
    token: str
    token_id: int
    bytes: list[int]
    logprob: float


class Token(Model):
    token_id: int
    part: Part | None = Field(
        default=None,
        description="What it wrote: content, reasoning with its markers, or neither. "
        "The first release does not say.",
    )


class Logprob(Alternative, Token):
    top_logprobs: list[Alternative]


class Jail(Model):
    why: str | None = Field(description="What the held text might become; null when the jail is empty again.")
    position: int = Field(description="The choice's tokens so far. A finish empties the jail too.")


class Finish(Model):
    reason: Literal["stop", "length", "tool_calls"]
    stop: str | int | None = Field(description="The stop string or stop token id that matched.")
    tokens: int


class Usage(Model):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    reasoning_tokens: int


class Done(Model):
    usage: Usage
    t: float


class Aborted(Failure, Done):
    """`code` is `cancelled` for a stream that was cancelled."""


class CleanFrame(Record):
    events: list[tuple[str, int, int, str, Any]] = Field(
        description="Stream id, sequence number, choice, kind, payload. "
        "Numbers count from 0 per stream, so a repeat can be dropped; -1 stands outside the count."
    )
