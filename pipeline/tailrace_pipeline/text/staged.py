"""A token machine whose pieces pass through stages, and that stops a model that repeats itself."""

from collections import deque
from collections.abc import Callable

from tailrace_pipeline.text.machine import Reason, TokenMachine
from tailrace_pipeline.text.shown_tokens import ShownTokens
from tailrace_pipeline.text.vocabulary import Vocabulary
from tailrace_runtime.guards.rule_set import RuleSet
from tailrace_runtime.stages import Piece, Verdict
from tailrace_runtime.stages.chain import Chain
from tailrace_schemas.records.guards import Guarding, Repetition
from tailrace_schemas.records.job import Parsing


class LoopDetector:
    """Gives the same answers as vLLM's check, but looks only at the earlier places of the newest token."""

    def __init__(self, repetition: Repetition) -> None:
        self._shortest, self._longest = repetition.min_pattern_size, repetition.max_pattern_size
        self._repeats = repetition.min_count - 1
        self._position = 0
        self._recent: deque[int] = deque()
        self._places: dict[int, list[int]] = {}
        # For each period, this many of the last tokens equal the token one period before them.
        self._runs: dict[int, int] = {}

    def feed(self, token: int) -> bool:
        self._position = position = self._position + 1
        places, runs, is_loop = self._places.setdefault(token, []), {}, False
        for place in places:
            if (period := position - place) >= self._shortest:
                runs[period] = self._runs.get(period, 0) + 1
                is_loop = is_loop or runs[period] >= period * self._repeats
        self._runs = runs
        places.append(position)
        self._recent.append(token)
        if len(self._recent) > self._longest:
            del self._places[oldest := self._recent.popleft()][0]
            if not self._places[oldest]:
                del self._places[oldest]
        return is_loop


class StagedMachine(TokenMachine):
    def __init__(
        self,
        vocabulary: Vocabulary,
        parsing: Parsing,
        seed: str,
        guarding: Guarding,
        rules: RuleSet,
        on_question: Callable[[], None],
    ) -> None:
        """Raise `UserError` if a stage cannot be created. `on_question` is called while verdicts are due."""
        super().__init__(vocabulary, parsing, seed)
        self.chain = Chain(rules.stages(guarding))
        self._on_question, self._min_tokens, self._tokens = on_question, parsing.min_tokens, 0
        self._shown_tokens: ShownTokens | None = None
        loop_rule = next((rules.rules[name] for name in guarding.rules if rules.rules[name].repetition), None)
        repetition = guarding.repetition or (loop_rule and loop_rule.repetition)
        self._loops = LoopDetector(repetition) if repetition and repetition.max_pattern_size else None
        self._loop_rule = None if guarding.repetition else loop_rule
        self._has_ended = False

    @property
    def attribution(self) -> ShownTokens | None:
        return self._shown_tokens

    @property
    def is_waiting(self) -> bool:
        return bool(self.chain.questions)

    def feed(self, token_id: int) -> str | list[Piece]:
        parsed = super().feed(token_id)
        if self._loops:
            self._look_for_loop(self._loops, token_id)
        self._tokens += 1
        if not isinstance(parsed, str):
            return self._after_stages(self.chain.feed(parsed))
        staged = self.chain.feed_content(parsed)
        if isinstance(staged, str):
            return [("text", staged)] if self.done else staged
        return self._after_stages(staged)

    def feed_attributed(self, token_id: int) -> list[Piece]:
        self._shown_tokens = self._shown_tokens or ShownTokens()
        self._shown_tokens.add_token(self._vocabulary.token_bytes(token_id))
        parsed = super().feed_attributed(token_id)
        if self._loops:
            self._look_for_loop(self._loops, token_id)
        self._tokens += 1
        return self._after_stages(self._through_stages(parsed))

    def on_verdict(self, rule: str, verdict: Verdict) -> list[Piece]:
        return self._after_stages(self.chain.on_verdict(rule, verdict))

    def finish(self, reason: Reason) -> list[Piece]:
        """End the tokens. Verdicts give more pieces while `is_waiting`. An abort drops what is held."""
        if reason == "abort":
            self._shown_tokens = None
            return []
        if self.is_looping:
            self.done, reason = False, "length"
        pieces = self._through_stages(super().finish(reason))
        self._has_ended = True
        if self.is_looping and self._loop_rule and not self.chain.stopped:
            pieces.append(self.chain.count(self._loop_rule.name, "block"))
        return self._after_stages(pieces + self.chain.finish(self.finish_reason))

    def _look_for_loop(self, loops: LoopDetector, token_id: int) -> None:
        if loops.feed(token_id) and self._tokens + 1 >= self._min_tokens and not self.done:
            self.done = self.is_looping = True

    def _through_stages(self, parsed: list[Piece]) -> list[Piece]:
        if self._shown_tokens and self._out.attribution:
            self._shown_tokens.add_input(parsed, self._out.attribution.drain())
        return self.chain.feed(parsed)

    def _after_stages(self, pieces: list[Piece]) -> list[Piece]:
        chain = self.chain
        if chain.stopped:
            self.done, self.finish_reason, self.stop_match = True, chain.stopped, None
        elif self._has_ended and self.finish_reason == "tool_calls" and not (chain.calls or chain.questions):
            self.finish_reason = "stop"
        if chain.questions:
            self._on_question()
        if self._shown_tokens:
            self._shown_tokens.add_output(pieces, chain.held)
        for kind, payload in pieces:
            if kind == "guard":
                payload["position"] = self._tokens
        return pieces
