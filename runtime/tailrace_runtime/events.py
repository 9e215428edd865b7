"""A stream's errors, and the rows of the `clean` topic that its reader accepts."""

import re
from typing import Any, NamedTuple

from tailrace_schemas.records.clean import TERMINAL, UNNUMBERED, Event, Usage
from tailrace_schemas.records.tokens import Failure

MAX_KEPT_MESSAGE = 300
# A quotation may be cut off before its end. An apostrophe inside a word neither begins nor ends one.
_QUOTATION = re.compile(r"""(?<!\w)(['"]).*?(?:(?<!\\)\1(?!\w)|$)""", re.DOTALL)


def without_quotations(message: str) -> str:
    """Return an error's message for a record that must hold nothing of a prompt, which an error may quote."""
    return _QUOTATION.sub("'…'", message[:MAX_KEPT_MESSAGE])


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
