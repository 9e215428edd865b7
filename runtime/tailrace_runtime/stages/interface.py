"""What a stage is given, and what it returns."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from tailrace_schemas.records.clean import FinishReason

# A piece is ("text", str), ("reasoning", str), ("call", {"index", "id", "name"}) or ("arguments", str).
# Arguments are JSON text, and belong to the latest call.
Piece: TypeAlias = tuple[str, Any]
TEXT_KINDS = frozenset({"text", "reasoning", "arguments"})


@dataclass(frozen=True, slots=True)
class Stop:
    """Ends the choice, and stops its engine. The stage is not called again."""

    reason: Literal["content_filter", "stop", "length"] = "content_filter"
    # The default is the rule that names the stage.
    rule: str | None = None


@dataclass(frozen=True, slots=True)
class Hit:
    """Counts a match in the metrics, and shows it in the console."""

    action: Literal["redact", "flag"] = "flag"
    rule: str | None = None


@dataclass(frozen=True, slots=True)
class Ask:
    """Has a worker call the stage's `answer`. The choice does not finish before the verdict has come."""

    # A stage never uses a number twice.
    number: int
    # This is any JSON value.
    question: Any


@dataclass(frozen=True, slots=True)
class Verdict:
    number: int
    answer: Any = None
    # This is set instead of the answer if the call failed or timed out.
    error: str | None = None


Output: TypeAlias = Piece | Stop | Hit | Ask


class Stage:
    """One choice's step. Its rule's other fields are the constructor's keyword arguments.

    Except for `answer`, the methods must be quick and deterministic: no clock, no randomness and no I/O.
    After a crash, another worker calls them again with the same input, and must get the same results.
    """

    # A call of `answer` is given up after this many seconds.
    timeout: float = 10

    def feed(self, piece: Piece) -> Iterable[Output]:
        return [piece]

    def on_verdict(self, verdict: Verdict) -> Iterable[Output]:
        """Take the answer to an `Ask`. Verdicts come in any order, also after `finish`."""
        return []

    def finish(self, reason: FinishReason) -> Iterable[Output]:
        """Return what is still held. This is not called after a cancel or an error, which drop held text."""
        return []

    async def answer(self, question: Any) -> Any:
        """Do an `Ask`'s slow work, and return JSON. This may run twice, and must not change the stage."""
        raise NotImplementedError("The stage asks, but has no method `answer`.")

    @property
    def held(self) -> int:
        """Return how many characters are held back. Without this, tokens that waited get no logprobs."""
        return 0

    def feed_content(self, text: str) -> str | Iterable[Output]:
        """Do what `feed` does for content. A stage that runs for every token can return just the content."""
        return self.feed(("text", text))
