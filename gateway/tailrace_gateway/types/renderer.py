"""How an API turns a stream into its answer."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tailrace_schemas.records.clean import Event
from tailrace_schemas.records.results import Head


class Renderer(ABC):
    """Turns one stream's clean events into an API's answer. A pure function of the head and the events."""

    def __init__(self, head: Head) -> None:
        self.head = head

    def opening(self) -> bytes:
        """Return the SSE events that precede all others and need no clean event."""
        return b""

    @abstractmethod
    def render(self, choice: int, kind: str, payload: Any) -> bytes:
        """Return zero or more SSE events, each ending in a blank line. An unknown kind gives none."""

    def render_all(self, events: Sequence[Event]) -> bytes:
        """Render the events in order. An API may override this with a faster equivalent."""
        return b"".join([self.render(*event) for event in events])

    @abstractmethod
    def keep_alive(self) -> bytes:
        """Return the bytes to send on an idle stream, without changing any state."""

    @abstractmethod
    def whole(self, choices: Sequence[Iterable[Event]]) -> Iterator[bytes]:
        """Yield the JSON of a non-streamed answer in pieces, so that a huge one is never all in memory.

        `choices` has each choice's events. Events of the whole stream are listed with the first choice's.
        A background answer that has not begun has no events.
        """


class WholeRenderer(Renderer):
    """A renderer for an API that never streams."""

    def render(self, choice: int, kind: str, payload: Any) -> bytes:
        return b""

    def keep_alive(self) -> bytes:
        return b""
