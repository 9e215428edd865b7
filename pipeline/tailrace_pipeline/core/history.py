"""A stored stream's events so far. Most are just their token's text, and so take no memory of their own."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tailrace_pipeline.core.choice import Choice
from tailrace_runtime.encoding.event_log import EventLog
from tailrace_runtime.encoding.runs import MAX_PIECES, events_of, text_run
from tailrace_schemas.records.clean import Event
from tailrace_schemas.records.results import Run

BLOCK_BYTES = 1024


class History:
    __slots__ = ("_choices", "_log", "_span", "_texts")

    def __init__(self, choices: Sequence[Choice], texts: Mapping[int, str]) -> None:
        """`texts` maps token ids to their text."""
        self._choices, self._texts = choices, texts
        # Besides runs, the log holds spans: a choice, a kind, and the range of tokens that are the events.
        self._log = EventLog(BLOCK_BYTES)
        # The last span stays here while it may grow.
        self._span: list[Any] | None = None

    def add(self, choice: int, kind: str, payload: Any) -> None:
        tokens = self._choices[choice].tokens if isinstance(payload, str) else None
        if not tokens or payload != self._texts.get(tokens[-1]):
            self.add_runs([(choice, kind, payload)])
            return
        span, end = self._span, len(tokens)
        if (
            span
            and span[3] == end - 1
            and span[0] == choice
            and span[1] == kind
            and end - span[2] <= MAX_PIECES
        ):
            span[3] = end
        else:
            self.add_runs([])
            self._span = [choice, kind, end - 1, end]

    def add_runs(self, runs: Iterable[Any]) -> None:
        items: list[Any] = [self._span, *runs] if self._span else list(runs)
        self._log.add(items)
        self._span = None

    def runs(self) -> Iterator[Run]:
        item: Any
        for item in self._log:
            yield self._run_of(*item) if isinstance(item[-1], int) and len(item) == 4 else item
        if self._span:
            yield self._run_of(*self._span)

    def events(self) -> Iterator[Event]:
        return (event for run in self.runs() for event in events_of(run))

    def _run_of(self, choice: int, kind: str, start: int, end: int) -> Run:
        tokens = self._choices[choice].tokens[start:end]
        return text_run(choice, kind, list(map(self._texts.__getitem__, tokens)))
