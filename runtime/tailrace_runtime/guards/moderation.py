"""The stages that have a classifier judge an answer, a sentence at a time."""

import re
from collections import deque
from dataclasses import dataclass
from typing import Any

from tailrace_runtime.guards.json_redactor import decoded
from tailrace_runtime.stages.interface import Ask, Hit, Output, Piece, Stage, Stop, Verdict
from tailrace_schemas.records.clean import FinishReason
from tailrace_schemas.records.guards import RequestedModeration, Rule

MAX_SENTENCE = 500
# A request that only wants scores is judged in passages of this length, since its text does not wait.
MAX_PASSAGE = 16_000
REQUESTED_TIMEOUT_S = 60
# A sentence has a word, so the number of a list's item does not end one.
_SENTENCE = re.compile(
    r"""(?>.*?[^\W\d]{2}) .*? (?: [.!?]["')\]*]*\s | [\n\u3002\uff01\uff1f] )""", re.VERBOSE | re.DOTALL
)


@dataclass(slots=True)
class _Sentence:
    piece: Piece
    is_json: bool = False
    number: int | None = None
    verdict: Verdict | None = None


class _SentenceStage(Stage):
    """Asks about each sentence as soon as it is complete, and acts on the verdicts in order."""

    def __init__(self, json_content: bool, *, holds: bool) -> None:
        self._json_content, self._holds = json_content, holds
        self._kind, self._unfinished = "text", ""
        self._waiting: deque[_Sentence] = deque()
        self._asked = 0

    def _judge(self, sentence: _Sentence, verdict: Verdict) -> list[Output]:
        """Return what takes the sentence's place. If the stage does not hold, the sentence has been sent."""
        raise NotImplementedError

    @property
    def held(self) -> int:
        lengths = (1 if one.piece[0] == "call" else len(one.piece[1]) for one in self._waiting)
        return len(self._unfinished) + sum(lengths) if self._holds else 0

    def feed(self, piece: Piece) -> list[Output]:
        kind, payload = piece
        outputs: list[Output] = [] if self._holds else [piece]
        if kind != self._kind:
            outputs += self._ask(len(self._unfinished))
            self._kind = kind
        if kind != "call":
            self._unfinished += payload
            while length := self._sentence_length(self._unfinished):
                outputs += self._ask(length)
        elif self._holds:
            self._waiting.append(_Sentence(piece))
        return outputs + self._release()

    def on_verdict(self, verdict: Verdict) -> list[Output]:
        next(one for one in self._waiting if one.number == verdict.number).verdict = verdict
        return self._release()

    def finish(self, reason: FinishReason) -> list[Output]:
        return self._ask(len(self._unfinished)) + self._release()

    def _sentence_length(self, text: str) -> int:
        if sentence := _SENTENCE.match(text, 0, MAX_SENTENCE):
            return sentence.end()
        return _cut(text, MAX_SENTENCE)

    def _ask(self, length: int) -> list[Output]:
        text, self._unfinished = self._unfinished[:length], self._unfinished[length:]
        is_json = self._kind == "arguments" or (self._kind == "text" and self._json_content)
        if not text.strip():
            self._waiting += [_Sentence((self._kind, text))] if text and self._holds else []
            return []
        self._waiting.append(_Sentence((self._kind, text), is_json, self._asked))
        self._asked += 1
        return [Ask(self._asked - 1, decoded(text) if is_json else text)]

    def _release(self) -> list[Output]:
        outputs: list[Output] = []
        while self._waiting and (self._waiting[0].number is None or self._waiting[0].verdict):
            sentence = self._waiting.popleft()
            outputs += self._judge(sentence, sentence.verdict) if sentence.verdict else [sentence.piece]
        return outputs


def _cut(text: str, most: int) -> int:
    """Return where to cut a long text, between two words if possible. Return 0 for a short one."""
    return 0 if len(text) < most else text.rfind(" ", most // 2, most) + 1 or most


class ModerationRuleStage(_SentenceStage):
    """The answer to each question is whether the rule matches."""

    def __init__(self, rule: Rule, json_content: bool) -> None:
        assert rule.moderator
        super().__init__(json_content, holds=rule.action != "flag")
        self._rule, self.moderator, self.timeout = rule, rule.moderator, rule.moderator.timeout

    def _judge(self, sentence: _Sentence, verdict: Verdict) -> list[Output]:
        action, (kind, text) = self._rule.action, sentence.piece
        if action == "flag":
            return [Hit()] if verdict.answer else []
        if not (verdict.answer or (verdict.error and self.moderator.on_error == "block")):
            return [sentence.piece]
        # A part of some JSON cannot be replaced without breaking it.
        if action == "block" or verdict.error or sentence.is_json:
            return [Stop()]
        return [(kind, text.replace(text.strip(), self._rule.replacement)), Hit("redact")]


class RequestedModerationStage(_SentenceStage):
    """Serves a request's `moderation` field. Each answer is a result of `/v1/moderations`."""

    timeout = REQUESTED_TIMEOUT_S

    def __init__(self, requested: RequestedModeration, json_content: bool) -> None:
        super().__init__(json_content, holds=requested.blocks)
        self.model = requested.model
        self._results: list[dict[str, Any]] = []
        self._error: str | None = None
        self._has_finished = False

    def finish(self, reason: FinishReason) -> list[Output]:
        self._has_finished = True
        return super().finish(reason)

    def _sentence_length(self, text: str) -> int:
        return super()._sentence_length(text) if self._holds else _cut(text, MAX_PASSAGE)

    def _judge(self, sentence: _Sentence, verdict: Verdict) -> list[Output]:
        self._error = self._error or verdict.error
        if not verdict.error:
            self._results = [worst_result([*self._results, verdict.answer])]
        if not self._holds:
            return []
        return [self._report(), Stop()] if verdict.error or verdict.answer["flagged"] else [sentence.piece]

    def _release(self) -> list[Output]:
        outputs = super()._release()
        return [*outputs, self._report()] if self._has_finished and not self._waiting else outputs

    def _report(self) -> Piece:
        return "moderation", {"error": self._error} if self._error else worst_result(self._results)


def worst_result(results: list[dict[str, Any]]) -> dict[str, Any]:
    """Join one classifier's results for the parts of a text. Each category gets its highest score."""
    joined: dict[str, Any] = {"flagged": any(result["flagged"] for result in results)}
    for field in ("categories", "category_scores", "category_applied_input_types"):
        names = results[0][field] if results else ()
        joined[field] = {name: max(result[field][name] for result in results) for name in names}
    return joined
