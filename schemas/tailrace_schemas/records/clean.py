"""The `clean` topic: the events for clients, in a form that belongs to no API."""

from typing import Any, Literal, TypeAlias

from pydantic import Field

from tailrace_schemas.base import Model, Record
from tailrace_schemas.records.guards import Action
from tailrace_schemas.records.tokens import Cancelled, Failed, Failure

# An event is a choice, a kind and a payload. Payloads are plain JSON values, which the models below describe.
Event: TypeAlias = tuple[int, str, Any]
Part: TypeAlias = Literal["text", "reasoning", "other"]
# Id, text, logprob and rank of a prompt token, then of its alternatives. The first token has no logprob.
PromptToken: TypeAlias = list[tuple[int, str, float | None, int | None]]
FinishReason: TypeAlias = Literal["stop", "length", "tool_calls", "content_filter"]
TERMINAL = frozenset({"done", "error"})
UNNUMBERED = -1
CANCELLED = "cancelled"
CLIENT_DISCONNECTED = "client_disconnected"
BY_CLIENT, BY_OPERATOR = "client_cancelled", "operator_cancelled"


def cancellation(reason: str) -> Failure:
    """Return the error of a cancelled stream. Recordings contain this message, so do not change it."""
    return Failure(code=CANCELLED, message=f"The request was cancelled ({reason}).", status=499)


class Delivery(Model):
    """Extra fields of the `tokens` entry with which a gateway ends an answer. Only the console reads them."""

    events_sent: int = Field(description="The client got at most this many of the stream's first events.")


class GaveUp(Failed, Delivery):
    """The gateway sent this error to the client, even if the stream had already ended in another way."""


class ClientLeft(Cancelled, Delivery):
    reason: str = CLIENT_DISCONNECTED


class Started(Model):
    prompt_tokens: int | None = Field(default=None, description="Set only for a prompt with images.")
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
        description="The part that the token belongs to: content, reasoning with its markers, or neither. "
        "Older records lack it.",
    )


class Logprob(Alternative, Token):
    top_logprobs: list[Alternative]


class Jail(Model):
    why: str | None = Field(description="What the held text might become; null when the jail is empty again.")
    position: int = Field(description="The choice's token count so far. A finish also empties the jail.")


class GuardHit(Model):
    rule: str
    action: Action
    position: int = Field(description="The choice's token count when the match was decided.")


class ModerationAsk(Model):
    """Some output, for the classifier that the request has named."""

    model: str
    text: str
    number: int
    checksum: int
    key_name: str | None
    users: list[str]


class Finish(Model):
    reason: FinishReason
    stop: str | int | None = Field(description="The stop string or stop token id that matched.")
    tokens: int
    is_loop: bool = Field(default=False, description="The model has repeated itself.")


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
    """The events of any number of streams.

    | kind        | payload                   | meaning                                              |
    |-------------|---------------------------|------------------------------------------------------|
    | `start`     | null, or `Started`        | An engine began. It is first, unless an `error` is.  |
    | `prompt`    | list of `PromptToken`     | The logprobs of the choice's prompt.                 |
    | `pooled`    | string                    | Little-endian float32, in base 64.                   |
    | `text`      | string                    | Content.                                             |
    | `reasoning` | string                    | Reasoning.                                           |
    | `call`      | `Call`                    | A tool call begins.                                  |
    | `arguments` | string                    | JSON text, added to the choice's latest call.        |
    | `logprobs`  | list of `Logprob`         | The logprobs of the choice's next event.             |
    | `tokens`    | list of `Token`           | The next event's token ids, without logprobs.        |
    | `jail`      | `Jail`                    | For debugging: the jail held or released text.       |
    | `guard`     | `GuardHit`                | A rule has matched.                                  |
    | `moderation`| object                    | The result that the request's `moderation` asks for. |
    | `finish`    | `Finish`                  | The choice is complete.                              |
    | `done`      | `Done`                    | Last: every choice is complete.                      |
    | `error`     | `Aborted`                 | Last: the stream failed or was cancelled.            |
    | `open`      | null                      | Answers `watched`: the stream's events follow.       |
    | `absent`    | null                      | Answers `watched`: the stream is not open.           |
    | `ask`       | `ModerationAsk`           | Asks a gateway for a `verdict`. It has no number.    |

    A `PromptToken` lists the id, text, logprob and rank of a token, and then of its alternatives.
    """

    events: list[tuple[str, int, int, str, Any]] = Field(
        description="Stream id, sequence number, choice, kind, payload. "
        "Numbers count from 0 per stream, so a repeat can be dropped; -1 marks an unnumbered event."
    )
