"""One choice of a stream: its tokens, its text machine and its timing."""

from array import array
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import cache, partial
from typing import Any
from zlib import crc32

import orjson

from tailrace_pipeline.core.calls import Calls
from tailrace_pipeline.text import Piece, TokenMachine, Vocabulary
from tailrace_pipeline.text.staged import StagedMachine
from tailrace_runtime.guards.rule_set import RuleSet
from tailrace_runtime.stages import Verdict
from tailrace_schemas.records.clean import PromptToken
from tailrace_schemas.records.job import TokenIds, pack_tokens, unpack_tokens
from tailrace_schemas.records.snapshots import ChoiceState, PastVerdict
from tailrace_schemas.records.tokens import Judged, Opened, PromptLogprobs, TokenLogprobs


def new_choices(
    opened: Opened, vocabulary: Vocabulary, rules: RuleSet, on_question: Callable[[], None]
) -> list["Choice"]:
    seeds = enumerate(f"{opened.id}/{index}" for index in range(opened.choices))
    if (guarding := opened.guarding) and guarding.acts_on_output:
        machine = partial(StagedMachine, vocabulary, opened.parsing, guarding=guarding, rules=rules)
        choices: list[Choice] = [
            StagedChoice(index, machine(seed, on_question=on_question)) for index, seed in seeds
        ]
    else:
        choices = [Choice(index, TokenMachine(vocabulary, opened.parsing, seed)) for index, seed in seeds]
    for choice in choices if opened.calls_salt else ():
        choice.calls = Calls()
    return choices


class Choice:
    __slots__ = (*ChoiceState.model_fields, "calls", "index", "machine")

    def __init__(self, index: int, machine: TokenMachine) -> None:
        self.index, self.machine = index, machine
        self.tokens = array("I")
        self.checksum = 0
        # The reason that was passed to `machine.finish`, or None while the choice runs.
        self.finished: Any = None
        # Logprobs of tokens whose text has not been sent yet, or only their ids if no more was requested.
        self.logprobs: list[dict[str, Any]] = []
        self.first_t: float | None = None
        self.first_step = 0
        self.last_t = self.longest_gap = self.jailed_ms = 0.0
        self.held_since: float | None = None
        self.held_for: str | None = None
        self.has_prompt_logprobs = self.lists_tokens = False
        self.verdicts: list[PastVerdict] = []
        # Snapshots leave these out, since restoring notes every piece again.
        self.calls: Calls | None = None

    @property
    def is_over(self) -> bool:
        return bool(self.finished) and not self.machine.is_waiting

    def note(self, pieces: list[tuple[str, Any]]) -> None:
        for kind, payload in pieces:
            data = payload.encode() if kind == "text" else orjson.dumps((kind, payload))
            self.checksum = crc32(data, self.checksum)
            if self.calls:
                self.calls.note(kind, payload)

    def time_jail(self, t: float, why: str | None) -> None:
        if self.held_since is not None:
            self.jailed_ms += max(t - self.held_since, 0)
        self.held_since, self.held_for = t if why else None, why

    def state(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in ChoiceState.model_fields}
        verdicts = [verdict.model_dump() for verdict in self.verdicts]
        return {**state, "tokens": pack_tokens(self.tokens), "verdicts": verdicts}

    def restore(self, state: ChoiceState) -> bool:
        """Replay the tokens without emitting events, and return whether they give the same output as before.

        After a change to a parser they may not. The counts are restored even then.
        """
        tokens = unpack_tokens(state.tokens)
        self._replay(tokens, state)
        same = self.checksum == state.checksum and (bool(state.finished) or not self.machine.done)
        for name, value in state:
            setattr(self, name, tokens if name == "tokens" else value)
        if self.held_since is not None and not self.held_for:
            self.held_for = self.machine.why_holding()
        return same

    def _replay(self, tokens: TokenIds, state: ChoiceState) -> None:
        reported, feed = len(tokens) - len(state.logprobs), self.machine.feed
        for token in tokens[:reported]:
            if isinstance(out := feed(token), str):
                self.checksum = crc32(out.encode(), self.checksum)
            else:
                self.note(out)
        for token in tokens[reported:]:
            self.note(self.machine.feed_attributed(token))
        if self.machine.attribution:
            self.machine.attribution.drain()
        if state.finished:
            self.note(self.machine.finish(state.finished))


class StagedChoice(Choice):
    __slots__ = ()
    machine: StagedMachine

    def judge(self, entry: Judged) -> list[Piece] | None:
        """Return the pieces that a verdict releases, or None if it answers no open question."""
        question = self.machine.chain.questions.get((entry.rule, entry.number))
        if question is None or question.checksum != entry.checksum:
            return None
        verdict = PastVerdict(position=len(self.tokens), was_finished=bool(self.finished), **dict(entry))
        self.verdicts.append(verdict)
        return self._apply(verdict)

    def state(self) -> dict[str, Any]:
        return super().state() | {"lists_tokens": self.machine.attribution is not None}

    def _apply(self, verdict: PastVerdict) -> list[Piece]:
        # A stage may change what it is given, and the snapshots still need the answer.
        return self.machine.on_verdict(
            verdict.rule, Verdict(verdict.number, deepcopy(verdict.answer), verdict.error)
        )

    def _replay(self, tokens: TokenIds, state: ChoiceState) -> None:
        try:
            for out in self._outputs(tokens, state):
                self.note([("text", out)] if isinstance(out, str) else out)
                if self.machine.attribution:
                    self.machine.attribution.drain()
        except Exception:
            # The stages no longer behave as they did, and no checksum equals this one.
            self.checksum = -1

    def _outputs(self, tokens: TokenIds, state: ChoiceState) -> Iterator[str | list[Piece]]:
        feed, position = self.machine.feed_attributed if state.lists_tokens else self.machine.feed, 0
        for verdict in (one for one in state.verdicts if not one.was_finished):
            yield from map(feed, tokens[position : verdict.position])
            yield self._apply(verdict)
            position = verdict.position
        yield from map(feed, tokens[position:])
        if state.finished:
            yield self.machine.finish(state.finished)
        yield from (self._apply(verdict) for verdict in state.verdicts if verdict.was_finished)


def describe_logprobs(vocabulary: Vocabulary, token: int, logprobs: TokenLogprobs) -> dict[str, Any]:
    def describe(token: int, logprob: float) -> dict[str, Any]:
        data = vocabulary.token_bytes(token)
        return {
            "token": data.decode(errors="replace"),
            "token_id": token,
            "bytes": list(data),
            "logprob": logprob,
        }

    logprob, alternatives = logprobs
    return {**describe(token, logprob), "top_logprobs": [describe(*pair) for pair in alternatives]}


def describe_prompt(vocabulary: Vocabulary, entry: PromptLogprobs) -> list[PromptToken]:
    @cache
    def text(token: int) -> str:
        return vocabulary.token_bytes(token).decode(errors="replace")

    described: list[PromptToken] = [[(entry.first_token, text(entry.first_token), None, None)]]
    for row in entry.rows:
        described.append([(token, text(token), logprob, rank) for token, logprob, rank in row])
    return described
