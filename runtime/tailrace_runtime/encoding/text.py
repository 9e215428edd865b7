"""Turns bytes into text, for every file and body: as UTF-8, unless a byte order mark says otherwise."""

import tomllib
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import webencodings

from tailrace_runtime.errors import UserError

_READ_BYTES = 64 << 10


def decode(data: bytes, errors: str = "strict") -> str:
    return str(webencodings.decode(data, "utf-8", errors)[0])


def read_text(path: Path) -> str:
    """Return a file's text, with Windows' line endings turned into plain ones."""
    try:
        return decode(path.read_bytes()).replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except ValueError as error:
        raise UserError(f"{path} is not TOML: {error}.") from None


class Utf8Transcoder:
    """Converts text to UTF-8 without a byte order mark, a chunk at a time.

    A byte that is not UTF-8 passes through, so that a parser can name its line. Bad UTF-16 raises
    `UnicodeError`.
    """

    def __init__(self) -> None:
        self._decoder = webencodings.IncrementalDecoder("utf-8", errors="surrogateescape")

    def feed(self, chunk: bytes, *, final: bool = False) -> bytes:
        return str(self._decoder.decode(chunk, final)).encode(errors="surrogateescape")


async def as_utf8(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    transcoder = Utf8Transcoder()
    async for chunk in chunks:
        yield transcoder.feed(chunk)
    yield transcoder.feed(b"", final=True)


class TextLine(NamedTuple):
    # Lines are counted as an editor counts them: from 1, and with the blank ones.
    number: int
    start: int
    # This is None if the line is too long.
    text: bytes | None


class LineSplitter:
    """Splits bytes into non-blank lines, and never buffers more than `max_bytes` of a line."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        # These describe the unfinished line.
        self._number, self._start, self._size = 1, 0, 0
        self._pieces: list[bytes] = []

    def feed(self, chunk: bytes) -> list[TextLine]:
        *endings, rest = chunk.split(b"\n")
        lines = [line for line in map(self._end_line, endings) if line.text is None or line.text.strip()]
        self._add(rest)
        return lines

    def _add(self, piece: bytes) -> None:
        self._size += len(piece)
        if self._size <= self._max_bytes:
            self._pieces.append(piece)

    def _end_line(self, last_piece: bytes) -> TextLine:
        self._add(last_piece)
        line = TextLine(
            self._number, self._start, b"".join(self._pieces) if self._size <= self._max_bytes else None
        )
        self._number, self._start, self._size = self._number + 1, self._start + self._size + 1, 0
        self._pieces.clear()
        return line


def read_lines(file: Any, max_bytes: int) -> Iterator[TextLine]:
    """Yield the lines of a buffered binary file in UTF-8, each as soon as it has arrived."""
    transcoder, splitter = Utf8Transcoder(), LineSplitter(max_bytes)
    while chunk := file.read1(_READ_BYTES):
        yield from splitter.feed(transcoder.feed(chunk))
    yield from splitter.feed(transcoder.feed(b"", final=True) + b"\n")
