"""The stages that apply patterns to each field of an answer."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tailrace_runtime.guards.json_redactor import JsonRedactor
from tailrace_runtime.guards.redactor import Part, PatternRules, Redactor, joined
from tailrace_runtime.matching.program import MAX_HELD
from tailrace_runtime.stages.interface import Hit, Output, Piece, Stage, Stop
from tailrace_schemas.records.clean import FinishReason
from tailrace_schemas.records.guards import Rule


@dataclass(slots=True)
class _Interruption:
    """The calls or the reasoning between two parts of the content."""

    outputs: list[Output] = field(default_factory=list)
    characters: int = 0


class RedactStage(Stage):
    """Clients join all content, so a match may go on after a call. A call thus waits behind held content."""

    def __init__(self, patterns: PatternRules, json_content: bool) -> None:
        self._patterns, self._json_content = patterns, json_content
        self._hits: list[Rule] = []
        self._content = self._new_redactor(json_content)
        self._kind = "text"
        # This reads the present stretch of reasoning, or the present call's arguments.
        self._other: Redactor | JsonRedactor | None = None
        self._interruptions: deque[_Interruption] = deque()

    @property
    def held(self) -> int:
        waiting = sum(interruption.characters for interruption in self._interruptions)
        return self._content.held + (waiting or (self._other.held if self._other else 0))

    def feed_content(self, text: str) -> str | list[Output]:
        if self._kind != "text":
            return self.feed(("text", text))
        parts = self._content.feed(text)
        if isinstance(parts, str) and not (self._hits or self._content.blocked_by):
            return parts
        return self._from_content(parts)

    def feed(self, piece: Piece) -> list[Output]:
        kind, payload = piece
        outputs = self._switch_to(kind) if kind != self._kind else []
        if kind == "text":
            return outputs + self._from_content(self._content.feed(payload))
        if kind == "call":
            return outputs + self._behind_content(self._call(payload), 1)
        assert self._other
        own = [(kind, joined(self._other.feed(payload))), *self._reports(self._other)]
        return outputs + self._behind_content(own, len(payload))

    def finish(self, reason: FinishReason) -> list[Output]:
        return self._switch_to("text") + self._end_content()

    def _new_redactor(self, is_json: bool) -> Redactor | JsonRedactor:
        return (JsonRedactor if is_json else Redactor)(self._patterns, self._hits)

    def _switch_to(self, kind: str) -> list[Output]:
        outputs: list[Output] = []
        if other := self._other:
            outputs = self._behind_content([(self._kind, joined(other.finish())), *self._reports(other)], 0)
        elif self._kind == "text" and kind != "text":
            outputs = self._interrupt_content()
        self._kind = kind
        self._other = None if kind in ("text", "call") else self._new_redactor(kind == "arguments")
        return outputs

    def _interrupt_content(self) -> list[Output]:
        if isinstance(self._content, JsonRedactor):
            return self._end_content()
        self._interruptions.append(_Interruption())
        self._content.mark()
        return self._from_content(self._content.feed(""))

    def _behind_content(self, outputs: list[Output], characters: int) -> list[Output]:
        if not self._interruptions:
            return outputs
        self._interruptions[-1].outputs += outputs
        self._interruptions[-1].characters += characters
        is_too_long = sum(interruption.characters for interruption in self._interruptions) > MAX_HELD
        return self._end_content() if is_too_long or isinstance(outputs[-1], Stop) else []

    def _end_content(self) -> list[Output]:
        outputs = self._from_content(self._content.finish())
        self._content = self._new_redactor(self._json_content)
        return outputs

    def _from_content(self, parts: str | list[Part]) -> list[Output]:
        outputs: list[Output] = []
        while isinstance(parts, list) and None in parts:
            mark = parts.index(None)
            outputs += ("text", joined(parts[:mark])), *self._interruptions.popleft().outputs
            parts = parts[mark + 1 :]
        return [*outputs, ("text", joined(parts)), *self._reports(self._content)]

    def _call(self, call: dict[str, Any]) -> list[Output]:
        """The model writes a call's name too, and some formats repeat it in the id."""
        redactor = Redactor(self._patterns, self._hits)
        name = joined(redactor.feed(call["name"])) + joined(redactor.finish())
        shown = call | {"name": name, "id": call["id"].replace(call["name"], name)}
        return self._reports(redactor) if redactor.blocked_by else [("call", shown), *self._reports(redactor)]

    def _reports(self, redactor: Redactor | JsonRedactor) -> list[Output]:
        reports: list[Output] = [
            Hit("flag" if one.action == "flag" else "redact", one.name) for one in self._hits
        ]
        self._hits.clear()
        return [*reports, Stop(rule=redactor.blocked_by.name)] if redactor.blocked_by else reports


class FlagStage(Stage):
    """Counts matches, and holds nothing back."""

    def __init__(self, patterns: PatternRules, json_content: bool) -> None:
        self._counter = RedactStage(patterns, json_content)

    def feed_content(self, text: str) -> str | list[Output]:
        outputs = self._counter.feed_content(text)
        return text if isinstance(outputs, str) else [("text", text), *_hits(outputs)]

    def feed(self, piece: Piece) -> list[Output]:
        return [piece, *_hits(self._counter.feed(piece))]

    def finish(self, reason: FinishReason) -> list[Output]:
        return _hits(self._counter.finish(reason))


def _hits(outputs: Iterable[Output]) -> list[Output]:
    return [output for output in outputs if isinstance(output, Hit)]
