"""Which rows of the `clean` topic a client is sent."""

from typing import Any

from tailrace_schemas.clean import TERMINAL, UNNUMBERED


class Sequence:
    """Of one stream: each event once, in order, up to the last."""

    __slots__ = ("gap", "last", "next")

    def __init__(self) -> None:
        self.next = 0
        self.gap = False
        # The payload of the event that ended it.
        self.last: dict[str, Any] | None = None

    def takes(self, row: list[Any]) -> bool:
        _, number, _, kind, payload = row
        if self.last or not (number == self.next or (number == UNNUMBERED and kind == "error")):
            self.gap |= number > self.next
            return False
        self.next += 1
        if kind in TERMINAL:
            self.last = dict(payload)
        return True
