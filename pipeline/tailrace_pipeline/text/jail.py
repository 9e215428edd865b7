"""The jail: text that has arrived and is not yet decided.

Parsers are generators. They read as if the whole text were there, and a read that needs more text yields
until that text arrives. No read can tell where a chunk ended, which is why chunking never matters.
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
# Only a marker's padding, or the quote of its attribute, may stand between the marker and its repeat.
BETWEEN_DOUBLES = re.compile(r'["\n]*')
RECENT_CHARS = 16


class Hidden(str):
    """The text of a special token that the client is not to see."""


class Markers:
    """A set of strings to search for. Where several start at one position, the longest wins."""

    def __init__(self, strings: Iterable[str]) -> None:
        self.strings = tuple(sorted(set(strings) - {""}, key=lambda string: (-len(string), string)))
        self._by_first: dict[str, list[str]] = {}
        for string in self.strings:
            self._by_first.setdefault(string[0], []).append(string)
        self.firsts = frozenset(self._by_first)
        self.next_candidate = re.compile("|".join(map(re.escape, sorted(self.firsts))) or "(?!)").search

    def at(self, text: str, position: int, ended: bool) -> str | None:
        """Return the marker at that position, "" if there is none, or None if that depends on more text."""
        left = len(text) - position
        if not left:
            return "" if ended else None
        for string in self._by_first.get(text[position], ()):
            if text.startswith(string, position):
                return string
            if left < len(string) and not ended and string.startswith(text[position:]):
                return None
        return ""

    def miss(self, text: str) -> bool:
        """Return whether no marker starts in the text, whatever follows the text."""
        candidate = self.next_candidate(text)
        while candidate and self.at(text, candidate.start(), False) == "":
            candidate = self.next_candidate(text, candidate.end())
        return candidate is None


@lru_cache(maxsize=4096)
def markers(*strings: str) -> Markers:
    return Markers(strings)


class Jail:
    """A text buffer. Inside `with jail as start`, it keeps what is read, so that `rewind` can go back."""

    def __init__(self) -> None:
        self.text = ""
        self.position = 0
        self.ended = False
        self.cut = False  # The stream was cut off before the model ended its turn.
        # Set while the parser only passes text on. Text without these markers may go straight to the sink.
        self.passing: tuple[Markers, Sink] | None = None
        self._base = 0
        self._kept: list[str] = []
        self._starts: list[int] = []
        self._hidden: deque[tuple[int, int]] = deque()

    def add(self, chunk: str, hidden: bool = False) -> None:
        """Append text. A hidden chunk is a special token that only parsers see, and the client does not."""
        if self._starts:
            if self.position:
                self._kept.append(self.text[: self.position])
        elif self._kept:
            self._kept.clear()
        self._base += self.position
        self.text = self.text[self.position :] + chunk
        self.position = 0
        if hidden:
            self._hidden.append((self.end - len(chunk), self.end))

    @property
    def offset(self) -> int:
        return self._base + self.position

    @property
    def end(self) -> int:
        """Return the offset of the next text to arrive."""
        return self._base + len(self.text)

    @property
    def holding(self) -> bool:
        return self.position < len(self.text) or (bool(self._starts) and self._starts[0] < self.offset)

    def held(self) -> str:
        start = self._starts[0] if self._starts else self.offset
        whole = "".join(self._kept) + self.text
        return whole[len(whole) - (self.end - start) :]

    def holds_whitespace(self) -> bool:
        """Return whether the held text ends in whitespace. Checking only its end keeps each step cheap."""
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
        self.position = offset - self._base

    def take(self, length: int) -> str:
        self.position += length
        return self.text[self.position - length : self.position]

    def pass_on(self, length: int, sink: Sink) -> None:
        """Send content or reasoning to its sink. Each special token is sent separately, as `Hidden` text."""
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

    def lookahead(self, reading: Reading[T]) -> Reading[T]:
        """Run a read as a lookahead: return its result, and consume nothing."""
        with self as start:
            result = yield from reading
            self.rewind(start)
        return result

    def next_char(self) -> Reading[str]:
        """Return the next character without consuming it, or "" at the end of the stream."""
        while self.position == len(self.text) and not self.ended:
            yield
        return self.text[self.position : self.position + 1]

    def peek(self, wanted: Markers) -> Reading[str]:
        while (found := wanted.at(self.text, self.position, self.ended)) is None:
            yield
        return found

    def accept(self, wanted: Markers) -> Reading[str]:
        found = yield from self.peek(wanted)
        self.position += len(found)
        return found

    def run(self, characters: re.Pattern[str], limit: int | None = None) -> Reading[str]:
        """Read the characters that a pattern of the form `[...]*` matches."""
        parts, start = [], self.offset
        while True:
            end = len(self.text) if limit is None else min(len(self.text), start + limit - self._base)
            match = characters.match(self.text, self.position, end)
            assert match is not None
            parts.append(match[0])
            self.position = match.end()
            if self.position < len(self.text) or self.ended or self.offset - start == limit:
                return "".join(parts)
            yield

    def spaces(self) -> Reading[str]:
        return self.run(SPACES)

    def skip_to(self, wanted: Markers) -> Reading[str]:
        """Skip whitespace if one of the markers follows it. Return that marker, and leave it unread."""
        with self as start:
            yield from self.spaces()
            found = yield from self.peek(wanted)
            if not found:
                self.rewind(start)
        return found

    def skip_past(self, wanted: Markers) -> Reading[str]:
        """Work like `skip_to`, but read the marker too."""
        return self.take(len((yield from self.skip_to(wanted))))

    def skip_doubles(self, marker: str) -> Reading[bool]:
        """Skip repeats of the marker that was just read, and return whether there were any."""
        wanted, first = markers(marker), self.offset
        while True:
            with self as start:
                yield from self.run(BETWEEN_DOUBLES, 2)
                if not (yield from self.accept(wanted)):
                    self.rewind(start)
                    return start > first

    def at_normal_end(self) -> Reading[bool]:
        """Return whether the model has ended its turn here."""
        return not (yield from self.next_char()) and not self.cut

    def ends_within(self, wanted: Markers) -> bool:
        """Return whether the stream has ended here, or partway through one of the markers."""
        return self.ended and wanted.at(self.text, self.position, False) is None

    def until(self, wanted: Markers, sink: Sink, visible: bool = False) -> Reading[str]:
        """Stream text to the sink up to a marker. Return the marker, unread, or "" if the stream ends."""
        while True:
            text = self.text
            found: str | None = ""
            candidate = wanted.next_candidate(text, self.position)
            while candidate and (found := wanted.at(text, candidate.start(), self.ended)) == "":
                candidate = wanted.next_candidate(text, candidate.end())
            length = (candidate.start() if candidate else len(text)) - self.position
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
        """Return the text up to a marker, which stays unread, or None if no marker is within the limit."""
        start = self.offset
        parts: list[str] = []
        while (remaining := limit - (self.offset - start)) > 0:
            if (yield from self.peek(wanted)):
                return "".join(parts)
            if self.position == len(self.text):
                break
            candidate = wanted.next_candidate(self.text, self.position + 1)
            end = candidate.start() if candidate else len(self.text)
            parts.append(self.take(min(remaining, end - self.position)))
        return None
