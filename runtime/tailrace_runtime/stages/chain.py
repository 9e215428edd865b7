"""Passes one choice's pieces through its stages, in order."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple
from zlib import crc32

from tailrace_runtime.encoding.json_values import dumps
from tailrace_runtime.stages.interface import TEXT_KINDS, Ask, Hit, Output, Piece, Stage, Stop, Verdict
from tailrace_schemas.records.clean import FinishReason
from tailrace_schemas.records.tokens import Judged

# These pieces report on the answer, and so pass the later stages by.
_REPORTS = ("guard", "moderation")


class Question(NamedTuple):
    """An `Ask` that has no verdict yet."""

    rule: str
    number: int
    content: Any
    stage: Stage

    @property
    def checksum(self) -> int:
        return crc32(dumps(self.content))

    def entry(self, verdict: Verdict, stream_id: str, choice: int, t: float) -> Judged:
        """Return the verdict as an entry for the stream's lane."""
        return Judged(
            t=t, id=stream_id, choice=choice, rule=self.rule, checksum=self.checksum, **asdict(verdict)
        )


class Chain:
    def __init__(self, stages: Sequence[tuple[str, Stage]]) -> None:
        """Each stage comes with the name of its rule."""
        self._rules, self._stages = [rule for rule, _ in stages], [stage for _, stage in stages]
        self.questions: dict[tuple[str, int], Question] = {}
        self.hits: Counter[str] = Counter()
        self.calls = 0
        # A stage has ended the choice for this reason.
        self.stopped: FinishReason | None = None
        self._reason: FinishReason | None = None
        # This many of the first stages take no more pieces.
        self._closed = 0

    @property
    def held(self) -> int:
        return sum(stage.held for stage in self._stages)

    def feed_content(self, text: str) -> str | list[Piece]:
        """Return just the text if there is nothing else. This runs for every token."""
        index = 0
        for stage in self._stages:
            outputs = stage.feed_content(text)
            if not isinstance(outputs, str):
                return self._go_on(index, outputs)
            if not outputs:
                return []
            text, index = outputs, index + 1
        return text

    def feed(self, pieces: list[Piece]) -> list[Piece]:
        return self._pass(0, pieces) + self._finish_stages()

    def on_verdict(self, rule: str, verdict: Verdict) -> list[Piece]:
        stage = self.questions.pop((rule, verdict.number)).stage
        return self._go_on(self._stages.index(stage), stage.on_verdict(verdict))

    def finish(self, reason: FinishReason) -> list[Piece]:
        """End the input. More pieces follow from verdicts for as long as there are `questions`."""
        self._reason = self._reason or reason
        return self._finish_stages()

    def count(self, rule: str, action: str) -> Piece:
        self.hits[rule] += 1
        return "guard", {"rule": rule, "action": action}

    def _go_on(self, index: int, outputs: Iterable[Output]) -> list[Piece]:
        return self._pass(index + 1, self._take(index, outputs)) + self._finish_stages()

    def _pass(self, first: int, pieces: list[Piece]) -> list[Piece]:
        for index in range(first, len(self._stages)):
            stage, fed, pieces = self._stages[index], pieces, []
            for piece in fed:
                if piece[0] in _REPORTS:
                    pieces.append(piece)
                elif index >= self._closed:
                    pieces += self._take(index, stage.feed(piece))
        return [self._numbered(piece) for piece in pieces]

    def _finish_stages(self) -> list[Piece]:
        """Finish each stage once the one before it can give no more pieces."""
        pieces: list[Piece] = []
        while self._reason and (index := self._closed) < len(self._stages):
            if index and self._is_asking(self._stages[index - 1]):
                break
            self._closed += 1
            pieces += self._pass(index + 1, self._take(index, self._stages[index].finish(self._reason)))
        return pieces

    def _is_asking(self, stage: Stage) -> bool:
        return any(question.stage is stage for question in self.questions.values())

    def _take(self, index: int, outputs: Iterable[Output]) -> list[Piece]:
        rule, pieces = self._rules[index], list[Piece]()
        for output in outputs:
            match output:
                case (str(kind), str(text)) if kind in TEXT_KINDS:
                    if text:
                        pieces.append((kind, text))
                case ("call", {"id": str(), "name": str()}) | ("moderation", dict()):
                    pieces.append(output)
                case Ask(number, content):
                    self.questions[rule, number] = Question(rule, number, content, self._stages[index])
                case Hit():
                    pieces.append(self.count(output.rule or rule, output.action))
                case Stop():
                    self._stop(index, output.reason)
                    return [*pieces, self.count(output.rule or rule, "block")]
                case _:
                    raise TypeError(f"The stage of the rule {rule!r} returned a bad {type(output).__name__}")
        return pieces

    def _stop(self, index: int, reason: FinishReason) -> None:
        self.stopped = self._reason = reason
        self._closed = max(self._closed, index + 1)
        later = self._stages[index + 1 :]
        self.questions = {key: one for key, one in self.questions.items() if one.stage in later}

    def _numbered(self, piece: Piece) -> Piece:
        """Number the calls again, since a stage may add or drop some."""
        kind, payload = piece
        if kind == "arguments" and not self.calls:
            raise ValueError("A stage returned arguments without a call")
        if kind != "call":
            return piece
        self.calls += 1
        return kind, {"index": self.calls - 1, "id": payload["id"], "name": payload["name"]}
