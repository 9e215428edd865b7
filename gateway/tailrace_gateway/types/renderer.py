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
        """SSE events that precede all others and need no clean event."""
        return b""

    @abstractmethod
    def render(self, choice: int, kind: str, payload: Any) -> bytes:
        """Zero or more SSE events, each ending in a blank line. Unknown kinds give none."""

    def render_all(self, events: Sequence[Event]) -> bytes:
        """As `render` of each in turn. An API may have a quicker way."""
        return b"".join([self.render(*event) for event in events])

    @abstractmethod
    def keep_alive(self) -> bytes:
        """What to send on a quiet stream. It changes no state."""

    @abstractmethod
    def whole(self, choices: Sequence[Iterable[Event]]) -> Iterator[bytes]:
        """The JSON of an answer that is not streamed, in pieces, so that a huge one is never all in memory.

        It takes each choice's events. The stream's own are the first choice's. A background answer that has
        not begun has none.
        """


class WholeRenderer(Renderer):
    """For an API that never streams."""

    def render(self, choice: int, kind: str, payload: Any) -> bytes:
        return b""

    def keep_alive(self) -> bytes:
        return b""
