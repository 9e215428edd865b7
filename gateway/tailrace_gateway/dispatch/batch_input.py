"""A batch's file of requests: copied, checked and indexed, a piece at a time."""

import hashlib
from array import array
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import NamedTuple

import webencodings

from tailrace_gateway.api.common.errors import invalid, quoted
from tailrace_gateway.dispatch.lines import read_line, too_long
from tailrace_gateway.errors import ApiError
from tailrace_gateway.offload import in_thread
from tailrace_gateway.storage.objects import Storage
from tailrace_schemas.storage import LineError

MAX_ERRORS = 100


class TextLine(NamedTuple):
    # As an editor counts, from 1 and with the blank ones.
    number: int
    start: int
    # None for one that is too long.
    text: bytes | None


async def as_utf8(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Passes on a byte that is not UTF-8, so that its line can be named. Bad UTF-16 raises `UnicodeError`."""
    decoder = webencodings.IncrementalDecoder("utf-8", errors="surrogateescape")
    async for chunk in chunks:
        yield decoder.decode(chunk).encode(errors="surrogateescape")
    yield decoder.decode(b"", final=True).encode(errors="surrogateescape")


class _Splitter:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        # Of the line that has not ended.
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


async def text_lines(chunks: AsyncIterator[bytes], max_bytes: int) -> AsyncIterator[list[TextLine]]:
    """Those that are not blank, as many at a time as a piece of the file ends."""
    splitter = _Splitter(max_bytes)
    async for chunk in chunks:
        yield await in_thread(partial(splitter.feed, chunk))
    yield splitter.feed(b"\n")


class Index:
    """Where each request lies in the file. Requests are numbered from 0."""

    def __init__(self, max_lines: int, max_bytes: int, line_for: Callable[[str | None], str]) -> None:
        self._max_lines, self._max_bytes, self._line_for = max_lines, max_bytes, line_for
        self.starts, self.sizes = array("Q"), array("Q")
        self.by_model: defaultdict[str, array[int]] = defaultdict(partial(array, "I"))
        self.errors: list[LineError] = []

    async def build(self, storage: Storage, path: str) -> None:
        # The line on which each `custom_id` first stands, by its digest.
        first_lines: dict[bytes, int] = {}
        async for lines in text_lines(storage.read(path), self._max_bytes):
            if not await in_thread(partial(self._take_all, lines, first_lines)):
                return
        if not (self.starts or self.errors):
            self.errors.append(LineError(code="empty_file", message="The file holds no request."))

    def _take_all(self, lines: list[TextLine], first_lines: dict[bytes, int]) -> bool:
        """Returns whether to go on."""
        for line in lines:
            if len(self.starts) == self._max_lines:
                message = f"A batch may have {self._max_lines} requests."
                self.errors.append(LineError(code="too_many_lines", message=message, line=line.number))
                return False
            try:
                self._take(line, first_lines)
            except ApiError as error:
                code = error.code or "invalid_request"
                self.errors.append(
                    LineError(code=code, message=error.message, line=line.number, param=error.param)
                )
            if len(self.errors) == MAX_ERRORS:
                return False
        return True

    def _take(self, line: TextLine, first_lines: dict[bytes, int]) -> None:
        if line.text is None:
            raise too_long(self._max_bytes)
        asked = read_line(line.text, self._max_bytes)
        digest = hashlib.blake2b(asked.custom_id.encode(), digest_size=16).digest()
        if (first := first_lines.setdefault(digest, line.number)) != line.number:
            message = f"The custom_id {quoted(asked.custom_id)} is that of line {first} too."
            raise invalid("custom_id", message, "duplicate_custom_id")
        self.by_model[self._line_for(asked.model)].append(len(self.starts))
        self.starts.append(line.start)
        self.sizes.append(len(line.text))
