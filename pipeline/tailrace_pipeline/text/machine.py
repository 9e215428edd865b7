"""The text machines that the pipeline and the commands use. Their output depends only on their input."""

from collections.abc import Callable
from typing import Literal

from tailrace_pipeline.text.attribution import Attribution, TokenParts
from tailrace_pipeline.text.detokenizer import detokenizer
from tailrace_pipeline.text.jail import Jail, Markers, Sink, markers
from tailrace_pipeline.text.pieces import Pieces
from tailrace_pipeline.text.spelling import plan_for
from tailrace_pipeline.text.stops import Stops
from tailrace_pipeline.text.turn import TurnParser
from tailrace_pipeline.text.vocabulary import Vocabulary
from tailrace_runtime.stages import Piece
from tailrace_schemas.records.clean import FinishReason
from tailrace_schemas.records.job import Parsing

Reason = Literal["stop", "length", "abort"]


class _Machine:
    """The base of both machines. Only the constructor raises, and only `UnknownFormat`."""

    def __init__(self, parsing: Parsing, seed: str = "") -> None:
        self.done = False
        self.finish_reason: FinishReason = "stop"
        self.stop_match: str | int | None = None
        self.reasoning_tokens = 0
        self._named = parsing.tool_choice == "named"
        self._stops = Stops(parsing.stop, parsing.include_stop_str_in_output) if any(parsing.stop) else None
        plan = plan_for(parsing.tool_parser, parsing.reasoning_parser, bool(parsing.tools))
        call_ids = plan.tools.call_ids if plan.tools else "opaque"
        self._out = Pieces(self._stops, seed, call_ids, parsing.earlier_calls)
        self._out.one_call = not parsing.parallel_tool_calls
        self._jail = Jail()
        tools = {tool.name: tool.parameters for tool in parsing.tools}
        self._turn = TurnParser(self._jail, self._out, plan, tools)
        self._program = self._turn.read(parsing.starts_in_reasoning)
        next(self._program)

    @property
    def tool_calls(self) -> int:
        return self._out.calls

    @property
    def malformed_calls(self) -> int:
        return self._out.malformed_calls

    @property
    def holding(self) -> bool:
        out, stops = self._out, self._stops
        return not self.done and bool(
            self._jail.holding or out.newlines or out.untyped or out.wrapped or (stops and stops.held)
        )

    def held(self) -> str:
        """Return the text that is held back."""
        out, before_stop = self._out, self._stops.held if self._stops else ""
        parts = [before_stop, "\n" * out.newlines, *out.wrapped, *out.untyped, self._jail.held()]
        return "" if self.done else "".join(parts)

    def why_holding(self) -> str:
        """Return the reasons for which text is held back, or "" if none is."""
        out, jail = self._out, self._jail
        reasons = (
            self._stops and self._stops.held and "may begin a stop string",
            out.newlines and "newlines, which are layout if the reasoning ends here",
            out.wrapped and "arguments that may stand in a wrapper",
            out.untyped and "a value that needs its end to be given a type",
            jail.holding and (self._turn.hold_reason or self._why_undecided()),
        )
        return "" if self.done else "; ".join(str(reason) for reason in reasons if reason)

    def _why_undecided(self) -> str:
        if self._jail.holds_whitespace():
            return "whitespace, which may be only layout"
        if self._out.in_call:
            return "may be a marker that ends a value or the call"
        return "may begin a marker or a call"

    def finish(self, reason: Reason) -> list[Piece]:
        """Flush the jail. An aborted stream counts as cut off, like one that reaches the token limit."""
        jail, out = self._jail, self._out
        cut = reason != "stop" and not self.done
        if not (self.done or jail.ended):
            jail.ended, jail.cut = True, cut
            next(self._program, None)
        self._program.close()
        out.end_content()
        if self._stops and self._stops.match is not None:
            self.stop_match = self._stops.match
        elif cut:
            self.finish_reason = "length"
        elif out.calls and not self._named:
            self.finish_reason = "tool_calls"
        return out.drain()

    def _read(self, text: str, hidden: bool = False) -> None:
        if text and not (self.done or self._jail.ended):
            self._jail.add(text, hidden)
            if self._out.attribution:
                self._out.attribution.add_text()
            next(self._program)
            if self._out.done:
                self.done = True
                self.stop_match = self._stops.match if self._stops else None


class TextMachine(_Machine):
    """Parses text that arrives in chunks of any size."""

    def feed(self, text: str) -> list[Piece]:
        self._read(text)
        return self._out.drain()


def _never(_: str) -> bool:
    return False


class TokenMachine(_Machine):
    """Parses one choice's token ids."""

    # Only a machine with stages stops a loop, or waits for verdicts.
    is_looping = False

    @property
    def is_waiting(self) -> bool:
        return False

    def __init__(self, vocabulary: Vocabulary, parsing: Parsing, seed: str) -> None:
        super().__init__(parsing, seed)
        self._vocabulary = vocabulary
        self._texts = vocabulary.texts
        self._detokenizer = detokenizer(vocabulary)
        self._hides_special = parsing.skip_special_tokens
        self._eos = frozenset() if parsing.ignore_eos else vocabulary.eos_token_ids
        self._stop_ids = frozenset(parsing.stop_token_ids)
        self._min_tokens_left = parsing.min_tokens if self._stops or self._stop_ids else 0
        self._last_eos: int | None = None
        self._stop_token: int | None = None
        # The hot path watches for these texts, so that a stop token takes the slow path.
        spelled = (vocabulary.token_bytes(token).decode(errors="ignore") for token in self._stop_ids)
        self._stop_texts = sorted(spelled)
        self._watched: dict[tuple[Markers, bool], Markers] = {}
        # Two tests of whether a token can bypass the parser: a quick one, and an exact one.
        self._can_bypass_quick: Callable[[str], bool] = _never
        self._can_bypass_exact: Callable[[str], bool] = _never
        self._sink: Sink | None = None
        self._choose_path()

    def feed(self, token_id: int) -> str | list[Piece]:
        """Parse a token. A `str` result is plain content, with the jail empty and the machine not done."""
        text = self._texts.get(token_id)
        if text and (self._can_bypass_quick(text) or self._can_bypass_exact(text)):
            if self._sink is None:
                return text
            self._sink(text)
            if self._turn.in_reasoning:
                self.reasoning_tokens += 1
            return self._out.drain()
        return self._feed_slowly(token_id, text)

    def feed_attributed(self, token_id: int) -> list[Piece]:
        """Parse a token like `feed`, and record in `attribution` which tokens go with each piece."""
        if self._out.attribution is None:
            self._out.attribution = Attribution(self._jail, len(self._stops.held) if self._stops else 0)
        self._out.attribution.add_token()
        fed = self._feed_slowly(token_id, self._texts.get(token_id))
        return [("text", fed)] if isinstance(fed, str) else fed

    @property
    def attribution(self) -> TokenParts | None:
        return self._out.attribution

    @property
    def holding(self) -> bool:
        return super().holding or (bool(self._detokenizer.unfinished) and not self.done)

    def held(self) -> str:
        unfinished = b"" if self.done else self._detokenizer.unfinished
        return super().held() + unfinished.decode(errors="backslashreplace")

    def why_holding(self) -> str:
        reasons = super().why_holding()
        if self._detokenizer.unfinished and not self.done:
            return "; ".join(filter(None, (reasons, "part of a character")))
        return reasons

    def finish(self, reason: Reason) -> list[Piece]:
        self._can_bypass_quick = self._can_bypass_exact = _never
        if self._stop_token is not None:
            # The model ended its turn, so what the jail holds still has to be read.
            self.done, self.stop_match, reason = False, self._stop_token, "stop"
        self._read(self._detokenizer.flush())
        pieces = super().finish(reason)
        if self._stop_token is not None:
            self.done = True
        return pieces

    def _feed_slowly(self, token_id: int, text: str | None) -> str | list[Piece]:
        if self.done:
            return []
        was_reasoning = self._turn.in_reasoning
        if self._stops:
            self._stops.armed = not self._min_tokens_left
        if self._min_tokens_left > 0:
            self._min_tokens_left -= 1
        if self._last_eos is not None:
            # More tokens came, so the previous EOS token only closed a message.
            self._read(self._vocabulary.piece(self._last_eos), hidden=True)
            self._last_eos = None
        if token_id in self._eos:
            self._last_eos = token_id
        elif token_id in self._stop_ids and not self._min_tokens_left:
            self._stop_token, self.done = token_id, True
        elif text and self._detokenizer.idle:
            self._read(text)
        elif self._hides_special and token_id in self._vocabulary.special_ids:
            self._read(self._vocabulary.piece(token_id), hidden=True)
        else:
            self._read(self._detokenizer.add(token_id))
        if (was_reasoning or self._turn.in_reasoning) and self._last_eos is None:
            self.reasoning_tokens += 1
        self._choose_path()
        pieces = self._out.drain()
        if len(pieces) == 1 and pieces[0][0] == "text" and not (self.done or self.holding):
            return str(pieces[0][1])
        return pieces

    def _choose_path(self) -> None:
        """Let tokens that cannot begin a marker bypass the parser while it only passes text on."""
        passing, stops = self._jail.passing, self._stops
        busy = self.done or self._min_tokens_left or self._last_eos is not None or (stops and not stops.armed)
        if passing is None or busy or not self._detokenizer.idle or (stops and stops.tail):
            self._can_bypass_quick = self._can_bypass_exact = _never
            return
        wanted, sink = passing
        is_content = sink == self._out.content
        if (watched := self._watched.get((wanted, is_content))) is None:
            stop_strings = stops.strings.strings if stops and is_content else ()
            watched = markers(*wanted.strings, *stop_strings, *self._stop_texts)
            self._watched[wanted, is_content] = watched
        self._can_bypass_quick, self._can_bypass_exact = watched.firsts.isdisjoint, watched.miss
        self._sink = None if is_content else sink
