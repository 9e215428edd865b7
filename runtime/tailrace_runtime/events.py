"""Selects the rows of the `clean` topic that a stream's reader accepts, and drops repeated rows."""

from typing import Any, NamedTuple

from tailrace_schemas.records.clean import TERMINAL, UNNUMBERED, Event, Usage
from tailrace_schemas.records.tokens import Failure


def error_event(failure: Failure, t: float) -> Event:
    """Return the last event of a stream whose usage is not known, and so is given as zero."""
    return 0, "error", {**failure.model_dump(), "usage": dict.fromkeys(Usage.model_fields, 0), "t": t}


class LastEvent(NamedTuple):
    kind: str
    payload: Any

    @property
    def is_error(self) -> bool:
        return self.kind == "error"


class EventCursor:
    """Accepts each event of one stream once and in order, up to the terminal event."""

    __slots__ = ("gap", "last", "next", "trusts_numbers")

    def __init__(self) -> None:
        self.next = 0
        # This becomes True when a row arrives before its predecessor.
        self.gap = False
        self.last: LastEvent | None = None
        # Once this is False, only an error without a number gets through.
        self.trusts_numbers = True

    def takes(self, number: int, kind: str, payload: Any) -> bool:
        if self.last:
            return False
        # A worker that does not know the next event number ends a stream with an unnumbered error.
        if not (number == self.next and self.trusts_numbers) and (number, kind) != (UNNUMBERED, "error"):
            if number > self.next and self.trusts_numbers:
                self.gap = True
            return False
        if kind in TERMINAL:
            self.last = LastEvent(kind, payload)
        self.next += 1
        return True
