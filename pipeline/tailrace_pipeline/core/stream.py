"""One stream: tokens in, and numbered clean events out."""

from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import Any, Literal
from zlib import crc32

from tailrace_pipeline.core.choice import (
    Choice,
    StagedChoice,
    describe_logprobs,
    describe_prompt,
    new_choices,
)
from tailrace_pipeline.core.history import History
from tailrace_pipeline.core.output import LaneOutput
from tailrace_pipeline.text import Piece, Vocabulary
from tailrace_runtime.encoding.runs import encode_runs
from tailrace_runtime.guards.rule_set import NO_RULES, RuleSet
from tailrace_runtime.stages.chain import Question
from tailrace_schemas.base import VERSION
from tailrace_schemas.records.clean import UNNUMBERED, Part, cancellation
from tailrace_schemas.records.job import pack_tokens
from tailrace_schemas.records.snapshots import Move, StreamState
from tailrace_schemas.records.tokens import (
    NOTHING_GRANTED,
    Accepted,
    Failure,
    Fenced,
    Isolation,
    Judged,
    Opened,
    Pooled,
    PromptLogprobs,
)


class Stream:
    __slots__ = (
        *StreamState.model_fields,
        *("id", "over", "ended_t", "failure", "cancel_reason"),
        *("_gaps", "_lists_tokens", "_out", "_own_sink", "_sinks", "_vocabulary"),
    )

    def __init__(
        self,
        opened: Opened,
        clean_lane: int,
        vocabulary: Vocabulary | None,
        out: LaneOutput,
        rules: RuleSet = NO_RULES,
    ) -> None:
        """Create a stream. Without a vocabulary, it has no choices and can only be failed."""
        self.id, self.opened = opened.id, opened
        on_question = partial(out.asking.setdefault, opened.id)
        self.choices = [] if vocabulary is None else new_choices(opened, vocabulary, rules, on_question)
        self.sequence = self.attempt = self.deaths = 0
        self.engine = opened.engine
        self.prefill_engine: str | None = None
        # The attempt has skipped tokens, and waits to be fenced.
        self.broken = False
        # While the attempt runs in isolation, this is the phase in which it began.
        self.isolation: str | None = None
        self.isolations_passed = 0
        self.over = False
        # These three describe how the stream ended, once it is over.
        self.ended_t = 0.0
        self.failure: Failure | None = None
        self.cancel_reason: str | None = None
        self.accepted_t: float | None = None
        self.waits_for_slot = False
        self.slot_t: float | None = None
        self.cached: dict[int, int] = {}
        self.measured: int | None = None
        self.model_version = opened.model_version
        self.moves: list[Move] = []
        self.history = History(self.choices, vocabulary.texts if vocabulary else {}) if opened.keep else None
        self.first_offset = 0
        # Only a `BudgetedStream` changes these two.
        self.granted = NOTHING_GRANTED
        self.parked: list[dict[str, Any]] = []
        self.lanes = [clean_lane]
        self._own_sink = out.events[clean_lane]
        self._sinks = [self._own_sink]
        self._vocabulary: Any = vocabulary
        self._lists_tokens = opened.lists_tokens
        self._out = out
        # A queued stream may be paused, so its gaps do not measure the model's speed.
        self._gaps = {} if opened.queued else out.gaps[opened.model]

    @property
    def needed_version(self) -> str | None:
        """Return the model version that the next attempt needs, or None if it may begin on any."""
        return None if self.accepted_t is None and not self.opened.keeps_version else self.model_version

    @property
    def needs_engine(self) -> bool:
        """Return False once only verdicts are missing."""
        return not all(choice.finished for choice in self.choices)

    @property
    def is_waiting(self) -> bool:
        """Return True until an engine has produced something."""
        return all(choice.first_t is None and not choice.finished for choice in self.choices)

    def questions(self, most_per_choice: int | None = None) -> list[tuple[int, Question]]:
        """Return the oldest questions that have no verdict, each with its choice."""
        return [
            (choice.index, question)
            for choice in self.choices
            if isinstance(choice, StagedChoice)
            for question in islice(choice.machine.chain.questions.values(), most_per_choice)
        ]

    def usage(self) -> dict[str, int]:
        prompt_tokens = self.measured or self.opened.prompt_tokens
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": sum(len(choice.tokens) for choice in self.choices),
            "cached_tokens": min(sum(self.cached.values()), prompt_tokens),
            "reasoning_tokens": sum(choice.machine.reasoning_tokens for choice in self.choices),
        }

    def take_accepted(self, entry: Accepted) -> None:
        self.model_version = entry.model_version
        if self.moves and self.moves[-1].ended is None:
            self.moves[-1].ended = entry.t
        self.accept(entry.t, waits=entry.waits)

    def accept(self, t: float, *, waits: bool = False) -> None:
        if self.waits_for_slot and not waits:
            self.waits_for_slot, self.slot_t = False, t
        if self.accepted_t is None:
            self.accepted_t, self.waits_for_slot = t, waits
            facts = {"prompt_tokens": self.measured, "model_version": self.model_version}
            self._emit(0, "start", {name: value for name, value in facts.items() if value} or None)
            if self.opened.renewed or (self.opened.response_id and self.opened.keep):
                self._out.begun.append(self.id)

    def take(self, row: list[Any], t: float) -> None:
        """Apply a step's row of the current attempt. This runs for every token of every stream."""
        choice, tokens = self.choices[row[2]], row[4]
        if row[3] != len(choice.tokens) or choice.finished or self.broken or not tokens:
            self.broken = self.broken or (row[3] > len(choice.tokens) and not choice.finished)
            return
        if choice.first_t is None:
            self.accept(t)
            choice.first_t, choice.first_step, self._out.is_urgent = t, len(tokens), True
        else:
            gap = t - choice.last_t
            if gap > choice.longest_gap:
                choice.longest_gap = gap
            self._gaps[gap] = self._gaps.get(gap, 0) + 1
        choice.last_t = t
        machine = choice.machine
        logprobs = iter(row[5]) if len(row) > 5 and row[5] else None
        out: str | list[Piece]
        for token in tokens:
            choice.tokens.append(token)
            if logprobs:
                choice.logprobs.append(describe_logprobs(self._vocabulary, token, next(logprobs)))
                out = machine.feed_attributed(token)
            elif self._lists_tokens:
                choice.logprobs.append({"token_id": token})
                out = machine.feed_attributed(token)
            else:
                out = machine.feed(token)
            if isinstance(out, str):
                choice.checksum = crc32(out.encode(), choice.checksum)
                if self.history is None:
                    # This inlines `_emit` for a stream that only its own gateway can read.
                    self._own_sink.append((self.id, self.sequence, choice.index, "text", out))
                    self.sequence += 1
                else:
                    self._emit(choice.index, "text", out)
                continue
            self._emit_pieces(choice, out)
            if machine.done:
                self._command({"type": "abort", "choice": choice.index})
                self._finish(choice, "stop", t)
                return
        why = machine.why_holding() if not isinstance(out, str) and machine.holding else None
        if why != choice.held_for:
            choice.time_jail(t, why)
            self._emit(choice.index, "jail", {"why": why, "position": len(choice.tokens)})

    def take_prompt_logprobs(self, entry: PromptLogprobs) -> None:
        choice = self.choices[entry.choice]
        if not (choice.has_prompt_logprobs or choice.finished or self.broken):
            self.accept(entry.t)
            choice.has_prompt_logprobs = True
            self._emit(choice.index, "prompt", describe_prompt(self._vocabulary, entry))

    def take_pooled(self, entry: Pooled) -> None:
        choice = self.choices[entry.choice]
        if not (choice.finished or self.broken):
            self.accept(entry.t)
            self._emit(choice.index, "pooled", entry.values)
            self._finish(choice, "stop", entry.t)

    def take_verdict(self, entry: Judged) -> None:
        choice = self.choices[entry.choice]
        if isinstance(choice, StagedChoice) and (pieces := choice.judge(entry)) is not None:
            self._emit_pieces(choice, pieces)
            if choice.finished:
                self._announce_finish(choice, entry.t)
            elif choice.machine.done:
                self._command({"type": "abort", "choice": choice.index})
                self._finish(choice, "stop", entry.t)

    def end_choice(self, index: int, position: int, reason: Literal["stop", "length"], t: float) -> None:
        choice = self.choices[index]
        if choice.finished or self.broken:
            return
        if position == len(choice.tokens):
            self.accept(t)
            self._finish(choice, reason, t)
        else:
            self.broken = True

    def fail(self, failure: Failure, t: float, *, release: bool = True) -> None:
        """End the stream with an error. Flush the jails first, unless `release` is False."""
        for choice in self.choices:
            if not choice.finished:
                choice.time_jail(t, None)
                if release:
                    self._emit_pieces(choice, choice.machine.finish("abort"))
                    self._emit_last_tokens(choice)
        self._command({"type": "abort"})
        self._emit(0, "error", {**failure.model_dump(), "usage": self.usage(), "t": t})
        self._close(failure, t)

    def cancel(self, reason: str, t: float) -> None:
        self.cancel_reason = reason
        self.fail(cancellation(reason), t)

    def take_isolation(self, entry: Isolation) -> None:
        """Track isolation. Passing it clears the stream of blame for the engines that it has lost."""
        if entry.phase == "passed" and self.isolation:
            self.deaths = 0
            self.isolations_passed += 1
        self.isolation = None if entry.phase == "passed" else entry.phase

    def move(self, fence: Fenced) -> None:
        """Give the next attempt to the fence's engine, with the tokens so far."""
        assert self.opened.request is not None
        if fence.reason == "prefilled":
            self.prefill_engine = self.engine
        else:
            self._command({"type": "abort"})
            self.deaths += fence.reason != "left"
            self._note_move(fence)
        self.attempt, self.engine, self.broken = self.attempt + 1, fence.engine, False
        isolation = {"isolated_tokens": fence.isolated_tokens, "isolate_alone": self.isolation is not None}
        self.isolation = None
        generated = {
            choice.index: pack_tokens(choice.tokens) for choice in self.choices if not choice.finished
        }
        retry = {"request": self.opened.request.model_dump(), "generated": generated}
        # The stream keeps no copy of a hand-over, so no later attempt can use it again.
        hand_over = {"hand_over": fence.hand_over.model_dump()} if fence.hand_over else {}
        self._command({"type": "retry", **retry, **isolation, **hand_over})

    def watch(self, lane: int) -> None:
        """Resend all events to a `clean` lane, and send future events there too."""
        assert self.history is not None
        sink = self._out.events[lane]
        # A stream may have no events yet, and a replay repeats any `absent` from before it was opened.
        sink.append((self.id, UNNUMBERED, 0, "open", None))
        sink.extend((self.id, sequence, *event) for sequence, event in enumerate(self.history.events()))
        if lane not in self.lanes:
            self.lanes.append(lane)
            self._sinks.append(sink)

    def state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in StreamState.model_fields} | {
            "opened": self.opened.model_dump(),
            "choices": [choice.state() for choice in self.choices],
            "history": self.history and list(self.history.runs()),
            "moves": [move.model_dump() for move in self.moves],
        }

    def restore(self, state: StreamState) -> bool:
        """Restore the stream, and return whether the parsers reproduce the output that the client got."""
        for name, value in state:
            if name not in ("choices", "history"):
                setattr(self, name, value)
        if self.history:
            self.history.add_runs(state.history or ())
        self._sinks = [self._out.events[lane] for lane in state.lanes]
        agreed = [choice.restore(saved) for choice, saved in zip(self.choices, state.choices, strict=False)]
        return all(agreed) and len(self.choices) == len(state.choices)

    def force_fail(self, failure: Failure, t: float) -> None:
        """Fail the stream with an unnumbered error too, as readers that are ahead drop a numbered one."""
        self.fail(failure, t, release=False)
        for sink in self._sinks:
            sink.append((self.id, UNNUMBERED, *sink[-1][2:]))

    def _note_move(self, fence: Fenced) -> None:
        last_activity = max(self.accepted_t or self.opened.t, *(choice.last_t for choice in self.choices))
        if self.moves:
            earlier = self.moves[-1]
            earlier.ended = earlier.ended or fence.t
            last_activity = max(last_activity, earlier.ended)
        self.moves.append(Move(began=last_activity, reason=fence.reason, engine=fence.engine))

    def _emit(self, choice: int, kind: str, payload: Any) -> None:
        for sink in self._sinks:
            sink.append((self.id, self.sequence, choice, kind, payload))
        self.sequence += 1
        if self.history is not None:
            self.history.add(choice, kind, payload)

    def _emit_pieces(self, choice: Choice, pieces: list[Piece]) -> None:
        choice.note(pieces)
        attribution = choice.machine.attribution
        token_parts = attribution.drain() if attribution else []
        for number, (kind, payload) in enumerate(pieces):
            if number < len(token_parts):
                self._emit_tokens(choice, token_parts[number])
            self._emit(choice.index, kind, payload)

    def _emit_tokens(self, choice: Choice, parts: Sequence[Part | None]) -> None:
        entries = [
            entry | {"part": part} for entry, part in zip(choice.logprobs, parts, strict=False) if part
        ]
        del choice.logprobs[: len(parts)]
        if entries:
            self._emit(choice.index, "logprobs" if "logprob" in entries[0] else "tokens", entries)

    def _emit_last_tokens(self, choice: Choice) -> None:
        if attribution := choice.machine.attribution:
            self._emit_tokens(choice, attribution.rest())

    def _finish(self, choice: Choice, reason: Literal["stop", "length"], t: float) -> None:
        self._emit_pieces(choice, choice.machine.finish(reason))
        choice.time_jail(t, None)
        choice.finished = reason
        self._announce_finish(choice, t)

    def _announce_finish(self, choice: Choice, t: float) -> None:
        if (machine := choice.machine).is_waiting:
            return
        self._emit_last_tokens(choice)
        finish = {"reason": machine.finish_reason, "stop": machine.stop_match, "tokens": len(choice.tokens)}
        self._emit(choice.index, "finish", finish | {"is_loop": True} if machine.is_looping else finish)
        # Choices tend to finish in order, and there may be thousands, so check the last first.
        if all(choice.is_over for choice in reversed(self.choices)):
            self._emit(0, "done", {"usage": self.usage(), "t": t})
            self._close(None, t)

    def _close(self, failure: Failure | None, t: float) -> None:
        self.over = self._out.is_urgent = True
        self.failure, self.ended_t = failure, t
        if self.history is not None:
            self._out.results.append((self.id, encode_runs(self.history.runs())))

    def _command(self, fields: dict[str, Any]) -> None:
        if self.engine:
            self._out.commands.append(
                (self.engine, {"v": VERSION, "id": self.id, "attempt": self.attempt, **fields})
            )
