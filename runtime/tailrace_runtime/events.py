"""Which rows of the `clean` topic a stream's reader takes. A row may come twice, and counts once."""

from typing import Any, NamedTuple

from tailrace_schemas.records.clean import TERMINAL, UNNUMBERED


class LastEvent(NamedTuple):
    kind: str
    payload: Any

    @property
    def is_error(self) -> bool:
        return self.kind == "error"


class EventCursor:
    """Of one stream: each event once, in order, up to the last."""

    __slots__ = ("gap", "last", "next", "trusts_numbers")

    def __init__(self) -> None:
        self.next = 0
        # A row has come ahead of its turn.
        self.gap = False
        self.last: LastEvent | None = None
        # Once this is False, only an error without a number gets through.
        self.trusts_numbers = True

    def takes(self, number: int, kind: str, payload: Any) -> bool:
        if self.last:
            return False
        # A worker that cannot know how far readers have come ends a stream outside the count.
        if not (number == self.next and self.trusts_numbers) and (number, kind) != (UNNUMBERED, "error"):
            if number > self.next and self.trusts_numbers:
                self.gap = True
            return False
        if kind in TERMINAL:
            self.last = LastEvent(kind, payload)
        self.next += 1
        return True
