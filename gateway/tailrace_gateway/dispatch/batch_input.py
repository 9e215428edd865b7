"""Validates and indexes a batch's input file, one chunk at a time."""

import hashlib
from array import array
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from functools import partial

from tailrace_gateway.api.common.errors import invalid, quoted
from tailrace_gateway.dispatch.lines import read_line, too_long
from tailrace_gateway.errors import ApiError
from tailrace_gateway.offload import in_thread
from tailrace_gateway.storage.file_store import FileStore
from tailrace_runtime.encoding.text import LineSplitter, TextLine
from tailrace_schemas.records.storage import LineError

MAX_ERRORS = 100


async def text_lines(chunks: AsyncIterator[bytes], max_bytes: int) -> AsyncIterator[list[TextLine]]:
    """Yield the lines that are not blank, in one list for each chunk of the file."""
    splitter = LineSplitter(max_bytes)
    async for chunk in chunks:
        yield await in_thread(partial(splitter.feed, chunk))
    yield splitter.feed(b"\n")


class Index:
    """Where each request lies in the file. Requests are numbered from 0."""

    def __init__(self, max_lines: int, max_bytes: int, backlog_key: Callable[[str | None], str]) -> None:
        self._max_lines, self._max_bytes, self._backlog_key = max_lines, max_bytes, backlog_key
        self.starts, self.sizes = array("Q"), array("Q")
        self.by_model: defaultdict[str, array[int]] = defaultdict(partial(array, "I"))
        self.errors: list[LineError] = []

    async def build(self, store: FileStore, path: str) -> None:
        # This maps the digest of each `custom_id` to the first line that has it.
        first_lines: dict[bytes, int] = {}
        async for lines in text_lines(store.read(path), self._max_bytes):
            if not await in_thread(partial(self._take_all, lines, first_lines)):
                return
        if not (self.starts or self.errors):
            self.errors.append(LineError(code="empty_file", message="The file holds no request."))

    def _take_all(self, lines: list[TextLine], first_lines: dict[bytes, int]) -> bool:
        """Index the lines, and return whether to continue."""
        for line in lines:
            if len(self.starts) == self._max_lines:
                message = f"A batch may have {self._max_lines} requests."
                self.errors.append(LineError(code="too_many_lines", message=message, line=line.number))
                return False
            try:
                self._take(line, first_lines)
            except ApiError as error:
                code, message = error.code or "invalid_request", error.message
                self.errors.append(LineError(code=code, message=message, line=line.number, param=error.param))
            if len(self.errors) == MAX_ERRORS:
                return False
        return True

    def _take(self, line: TextLine, first_lines: dict[bytes, int]) -> None:
        if line.text is None:
            raise too_long(self._max_bytes)
        parsed = read_line(line.text, self._max_bytes)
        digest = hashlib.blake2b(parsed.custom_id.encode(), digest_size=16).digest()
        if (first := first_lines.setdefault(digest, line.number)) != line.number:
            message = f"The custom_id {quoted(parsed.custom_id)} is that of line {first} too."
            raise invalid("custom_id", message, "duplicate_custom_id")
        self.by_model[self._backlog_key(parsed.model)].append(len(self.starts))
        self.starts.append(line.start)
        self.sizes.append(len(line.text))
