"""One stream's log, without the duplicates and stale attempts that the pipeline and gateway also drop."""

from bisect import bisect_left
from collections import Counter
from typing import Any

from tailrace_gateway.console.verdict import Verdict, gateway_verdict, is_receipt, pipeline_verdict
from tailrace_runtime.encoding.records import BadRecord, validate
from tailrace_runtime.events import EventCursor
from tailrace_schemas.records import tokens as entries
from tailrace_schemas.records.clean import TERMINAL, Done, Finish

MAX_TOKENS = 20_000
MAX_EVENTS = 40_000


class Timeline:
    """Consumes entries and events in lane order, and appends new items to `tokens`, `marks` and `events`."""

    def __init__(self, opened: entries.Opened) -> None:
        self._opened, self._engine = opened, opened.engine
        # Each token is a tuple of choice, time and token id.
        self.tokens: list[tuple[int, float, int]] = []
        # Marks are the entries other than steps, plus a `dropped` mark for tokens that were discarded.
        self.marks: list[dict[str, Any]] = []
        self.events: list[list[Any]] = []
        # This is set if the gateway itself ended the client's answer.
        self.verdict: Verdict | None = None
        # These are the sequence numbers of all events ever added to `events`.
        self._numbers: list[int] = []
        self._cursor = EventCursor()
        self._attempt = self._seen = 0
        self._broken = self._over = self._is_accepted = self._has_receipt = False
        self._positions: Counter[int] = Counter()
        self._ended: set[int] = set()
        # An engine generates a few tokens past a stop string, so only the pipeline knows a choice's length.
        self._lengths: dict[int, int] = {}
        self._total: int | None = None

    @property
    def cut(self) -> bool:
        return self._seen > MAX_TOKENS or self._cursor.next > MAX_EVENTS

    @property
    def wants_entries(self) -> bool:
        if self._over or self._seen > MAX_TOKENS:
            return False
        if self._total is None:
            return True
        counted = sum(min(n, self._lengths.get(choice, n)) for choice, n in self._positions.items())
        return counted < self._total

    @property
    def wants_events(self) -> bool:
        return not self._cursor.last and self._cursor.next <= MAX_EVENTS

    @property
    def wants_more(self) -> bool:
        return self.wants_entries or self.wants_events

    @property
    def has_ended(self) -> bool:
        return self._cursor.last is not None

    @property
    def awaited_engine(self) -> str | None:
        """Return the engine of the current attempt, unless the stream needs no more of it."""
        is_done = len(self._ended.union(self._lengths)) >= self._opened.choices
        return None if is_done or self._over or self.has_ended else self._engine

    @property
    def lacks_receipt(self) -> bool:
        """Return whether the stream has ended, and its gateway has not said what the client got."""
        if self.verdict or self._has_receipt or not self.has_ended:
            return False
        verdict = pipeline_verdict(self._cursor.last)
        return self._opened.confirms_delivery or bool(verdict and verdict.error.code == entries.GATEWAY_LOST)

    def delivery(self) -> dict[str, Any]:
        """Return the fields of a report's last line that say what is known of the client's answer."""
        verdict = self.verdict or pipeline_verdict(self._cursor.last)
        error = verdict.error.model_dump(include={"status", "code", "message"}) if verdict else {}
        if self.lacks_receipt:
            return {"unconfirmed": {"error": error or None}}
        if not verdict:
            return {}
        sent = self._cursor.next if verdict.events_sent is None else verdict.events_sent
        return {"told": {**error, "t": verdict.t, "events": bisect_left(self._numbers, sent)}}

    def entries_caught_up(self) -> None:
        """Stop reading entries if the last event has arrived, since no later token can count."""
        self._over = self._over or self._total is not None

    def add_entry(self, raw: Any) -> None:
        self._has_receipt = self._has_receipt or is_receipt(raw)
        self.verdict = self.verdict or gateway_verdict(raw)
        try:
            (entry,) = validate(entries.TokensFrame, {"entries": [raw]}).entries
        except BadRecord:
            return
        if self._over or self._seen > MAX_TOKENS:
            return
        if isinstance(entry, entries.Step):
            for row in entry.rows:
                self._add_row(row, entry.t)
        elif getattr(entry, "attempt", None) in (None, self._attempt):
            self._change(entry)

    def add_event(self, row: list[Any]) -> None:
        _, number, choice, kind, payload = row[:5]
        is_wanted = self.wants_events and isinstance(number, int)
        if not (is_wanted and self._cursor.takes(number, str(kind), payload)):
            return
        try:
            if kind == "finish":
                self._lengths[choice] = validate(Finish, payload).tokens
            elif kind in TERMINAL:
                self._total = validate(Done, payload).usage.completion_tokens
        except (BadRecord, TypeError):
            return
        if kind == "pooled":
            payload = {"size": len(payload.rstrip("=")) * 3 // 16, "first": payload[:32]}
        if kind not in ("logprobs", "tokens", "prompt", "moderation"):
            self.events.append([choice, kind, payload])
            self._numbers.append(self._cursor.next - 1)

    def _add_row(self, row: entries.Row, t: float) -> None:
        _, attempt, choice, position, tokens, _ = entries.StepRow(*row)
        expected, current = self._positions[choice], attempt == self._attempt
        if choice in self._ended or (current and position < expected):
            return
        self._broken = self._broken or (current and position > expected)
        tokens_left = max(MAX_TOKENS - self._seen, 0)
        self._seen += len(tokens)
        if current and not self._broken:
            self.tokens += [(choice, t, token) for token in tokens[:tokens_left]]
            self._positions[choice] += len(tokens)
        elif tokens:
            self.marks.append({"type": "dropped", "t": t, "attempt": attempt, "tokens": len(tokens)})

    def _change(self, entry: entries.Entry) -> None:
        match entry:
            case entries.Ended():
                if self._broken or entry.choice in self._ended:
                    return
                self._broken = entry.position != self._positions[entry.choice]
                if not self._broken:
                    self._ended.add(entry.choice)
                return
            case entries.Fenced():
                self._attempt, self._broken = self._attempt + 1, False
                self._engine, self._is_accepted = entry.engine, False
            case entries.Failed() | entries.Cancelled():
                self._over = True
            case entries.Accepted():
                if entry.waits and self._is_accepted:
                    return
                self._is_accepted = True
            case _:
                return
        # A hand-over holds an engine's address, which is not for a team to see.
        mark = entry.model_dump(exclude={"id", "hand_over"})
        self.marks.append({**mark, "positions": dict(self._positions)})
