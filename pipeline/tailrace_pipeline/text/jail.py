"""The jail: text that has arrived and is not yet decided.

Parsers are generators. They read as if the whole text were there, and a read that needs more yields until
it comes. No read can tell where a chunk ended, which is why chunking never matters.
"""

import re
from collections import deque
from collections.abc import Callable, Generator, Iterable
from functools import lru_cache
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]
Sink: TypeAlias = Callable[[str], object]

SPACES = re.compile(r"[ \t\r\n]*")
# What may stand between a marker and its double: its own padding, or the quote of its attribute.
BETWEEN_DOUBLES = re.compile(r'["\n]*')
RECENT_CHARS = 16


class Hidden(str):
    """The text of a special token that the client is not to see."""


class Markers:
    """Strings to look for. Where several start at one place, the longest wins."""

    def __init__(self, strings: Iterable[str]) -> None:
        self.strings = tuple(sorted(set(strings) - {""}, key=lambda string: (-len(string), string)))
        self._by_first: dict[str, list[str]] = {}
        for string in self.strings:
            self._by_first.setdefault(string[0], []).append(string)
        self.firsts = frozenset(self._by_first)
        self.next_candidate = re.compile("|".join(map(re.escape, sorted(self.firsts))) or "(?!)").search

    def at(self, text: str, place: int, ended: bool) -> str | None:
        """The marker at that place, "" if there is none, or None if only more text can tell."""
        left = len(text) - place
        if not left:
            return "" if ended else None
        for string in self._by_first.get(text[place], ()):
            if text.startswith(string, place):
                return string
            if left < len(string) and not ended and string.startswith(text[place:]):
                return None
        return ""

    def miss(self, text: str) -> bool:
        """None starts in the text, whatever follows it."""
        candidate = self.next_candidate(text)
        while candidate and self.at(text, candidate.start(), False) == "":
            candidate = self.next_candidate(text, candidate.end())
        return candidate is None


@lru_cache(maxsize=4096)
def markers(*strings: str) -> Markers:
    return Markers(strings)


class Jail:
    """Inside `with jail as start`, what is read is kept, so that `rewind` can go back to it."""

    def __init__(self) -> None:
        self.text = ""
        self.place = 0
        self.ended = False
        self.cut = False  # It ended, and not by the model's own choice.
        # Set while the parser only passes text on. Text without these markers may go straight to the sink.
        self.passing: tuple[Markers, Sink] | None = None
        self._base = 0
        self._kept: list[str] = []
        self._starts: list[int] = []
        self._hidden: deque[tuple[int, int]] = deque()

    def add(self, chunk: str, hidden: bool = False) -> None:
        """A hidden chunk is a special token: parsers see it, and it is cut from content and reasoning."""
        if self._starts:
            if self.place:
                self._kept.append(self.text[: self.place])
        elif self._kept:
            self._kept.clear()
        self._base += self.place
        self.text = self.text[self.place :] + chunk
        self.place = 0
        if hidden:
            self._hidden.append((self.end - len(chunk), self.end))

    @property
    def offset(self) -> int:
        return self._base + self.place

    @property
    def end(self) -> int:
        """The offset of the next text to arrive."""
        return self._base + len(self.text)

    @property
    def holding(self) -> bool:
        return self.place < len(self.text) or (bool(self._starts) and self._starts[0] < self.offset)

    def held(self) -> str:
        start = self._starts[0] if self._starts else self.offset
        whole = "".join(self._kept) + self.text
        return whole[len(whole) - (self.end - start) :]

    def holds_whitespace(self) -> bool:
        """Look only at the end of what is held, so that asking at every step stays cheap."""
        start = self._starts[0] if self._starts else self.offset
        recent = "".join(self._kept[-RECENT_CHARS:]) + self.text
        return recent[len(recent) - min(self.end - start, RECENT_CHARS) :].isspace()

    def __enter__(self) -> int:
        self._starts.append(self.offset)
        return self.offset

    def __exit__(self, *_: object) -> None:
        self._starts.pop()

    def rewind(self, offset: int) -> None:
        restored = [self.text]
        while self._base > offset:
            piece = self._kept.pop()
            if (surplus := len(piece) - (self._base - offset)) > 0:
                self._kept.append(piece[:surplus])
                piece = piece[surplus:]
            restored.append(piece)
            self._base -= len(piece)
        self.text = "".join(reversed(restored))
        self.place = offset - self._base

    def take(self, length: int) -> str:
        self.place += length
        return self.text[self.place - length : self.place]

    def pass_on(self, length: int, sink: Sink) -> None:
        """Gives content or reasoning to its sink. A special token goes by itself, as `Hidden` text."""
        end, hidden = self.offset + length, self._hidden
        while hidden and hidden[0][0] < end:
            start, stop = hidden[0]
            if start > self.offset:
                sink(self.take(start - self.offset))
            if min(stop, end) > self.offset:
                sink(Hidden(self.take(min(stop, end) - self.offset)))
            if stop > end:
                break
            hidden.popleft()
        if end > self.offset:
            sink(self.take(end - self.offset))

    def looking(self, reading: Reading[T]) -> Reading[T]:
        """Looks ahead: whatever it reads is left unread."""
        with self as start:
            result = yield from reading
            self.rewind(start)
        return result

    def next_char(self) -> Reading[str]:
        """Leaves it unread. Empty at the end."""
        while self.place == len(self.text) and not self.ended:
            yield
        return self.text[self.place : self.place + 1]

    def peek(self, wanted: Markers) -> Reading[str]:
        while (found := wanted.at(self.text, self.place, self.ended)) is None:
            yield
        return found

    def accept(self, wanted: Markers) -> Reading[str]:
        found = yield from self.peek(wanted)
        self.place += len(found)
        return found

    def run(self, characters: re.Pattern[str], limit: int | None = None) -> Reading[str]:
        """Reads what a pattern of the form `[...]*` matches."""
        parts, start = [], self.offset
        while True:
            end = len(self.text) if limit is None else min(len(self.text), start + limit - self._base)
            match = characters.match(self.text, self.place, end)
            assert match is not None
            parts.append(match[0])
            self.place = match.end()
            if self.place < len(self.text) or self.ended or self.offset - start == limit:
                return "".join(parts)
            yield

    def spaces(self) -> Reading[str]:
        return self.run(SPACES)

    def skip_to(self, wanted: Markers) -> Reading[str]:
        """Reads whitespace if one of the markers follows it, and leaves that marker unread."""
        with self as start:
            yield from self.spaces()
            found = yield from self.peek(wanted)
            if not found:
                self.rewind(start)
        return found

    def skip_doubles(self, marker: str) -> Reading[bool]:
        """Reads repeats of the marker that was just read. Returns whether there were any."""
        wanted, first = markers(marker), self.offset
        while True:
            with self as start:
                yield from self.run(BETWEEN_DOUBLES, 2)
                if not (yield from self.accept(wanted)):
                    self.rewind(start)
                    return start > first

    def at_normal_end(self) -> Reading[bool]:
        """The model has ended its turn here."""
        return not (yield from self.next_char()) and not self.cut

    def only_begins(self, wanted: Markers) -> bool:
        """The stream has ended here, or part of the way through one of the markers."""
        return self.ended and wanted.at(self.text, self.place, False) is None

    def until(self, wanted: Markers, sink: Sink, visible: bool = False) -> Reading[str]:
        """Passes text on as it comes, up to a marker, which is left unread. Returns "" at the end."""
        while True:
            text = self.text
            found: str | None = ""
            candidate = wanted.next_candidate(text, self.place)
            while candidate and (found := wanted.at(text, candidate.start(), self.ended)) == "":
                candidate = wanted.next_candidate(text, candidate.end())
            length = (candidate.start() if candidate else len(text)) - self.place
            if visible and self._hidden:
                self.pass_on(length, sink)
            elif length:
                sink(self.take(length))
            if found or self.ended:
                return found or ""
            if not candidate and not self._starts:
                self.passing = wanted, sink
            yield
            self.passing = None

    def phrase(self, wanted: Markers, limit: int) -> Reading[str | None]:
        """Reads up to a marker, which is left unread. None if there is none within the limit."""
        start = self.offset
        parts: list[str] = []
        while (room := limit - (self.offset - start)) > 0:
            if (yield from self.peek(wanted)):
                return "".join(parts)
            if self.place == len(self.text):
                break
            candidate = wanted.next_candidate(self.text, self.place + 1)
            parts.append(
                self.take(min(room, (candidate.start() if candidate else len(self.text)) - self.place))
            )
        return None
