"""Converts the `requests` of a message batch into the lines of a batch file while the body arrives."""

import hashlib
import json
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any

import ijson

from tailrace_gateway.api.common.errors import invalid, quoted
from tailrace_gateway.api.common.validation import parse_part
from tailrace_gateway.errors import ApiError
from tailrace_gateway.offload import in_thread
from tailrace_runtime.encoding.json_size import MAX_DEPTH, JsonSize
from tailrace_runtime.encoding.text import as_utf8
from tailrace_schemas.api.batches import MAX_MESSAGE_REQUESTS, BatchedMessage


class InlineRequests:
    def __init__(self, max_request_bytes: int, hold_memory: Callable[[int], None]) -> None:
        self._max_bytes, self._hold_memory = max_request_bytes, hold_memory
        self._parsed = ijson.sendable_list()
        self._parser = ijson.items_coro(self._parsed, "requests.item")
        # These measure the JSON since the last complete request, and the peak memory reserved for it.
        self._extent, self._held = JsonSize(), 0
        self._digests: set[bytes] = set()

    @property
    def count(self) -> int:
        return len(self._digests)

    async def lines(self, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        try:
            async for text in as_utf8(chunks):
                self._measure(text)
                if text and (lines := await in_thread(partial(self._take, text))):
                    yield lines
        except UnicodeError:
            raise invalid(None, "The request body is not text.", "invalid_json") from None
        yield self._take(None)
        if not self.count:
            raise invalid("requests", "`requests` needs at least one request.", "missing_required_parameter")

    def _measure(self, text: bytes) -> None:
        """Apply the limits of a request body to the request that is being parsed, since it is in memory."""
        extent = self._extent.add(text)
        if extent.size > self._max_bytes + len(text) or extent.excess:
            excess = extent.excess or f"more than {self._max_bytes} bytes"
            raise ApiError(413, f"`requests[{self.count}]` holds {excess}.", code="request_too_large")
        if extent.depth > MAX_DEPTH:
            raise invalid(
                "requests", f"The request body is nested more than {MAX_DEPTH} deep.", "invalid_json"
            )
        self._hold_memory(max(extent.footprint - self._held, 0))
        self._held = max(self._held, extent.footprint)

    def _take(self, text: bytes | None) -> bytes:
        try:
            if text is None:
                self._parser.close()
            else:
                self._parser.send(text)
        except (ijson.JSONError, ValueError) as error:
            reason = str(error).partition("\n")[0][:200]
            raise invalid(None, f"The request body is not valid JSON: {reason}", "invalid_json") from None
        lines = [self._line(request) for request in self._parsed]
        if lines:
            self._parsed.clear()
            self._extent.reset_counts()
        return b"".join(lines)

    def _line(self, request: Any) -> bytes:
        where = f"requests[{self.count}]"
        if self.count == MAX_MESSAGE_REQUESTS:
            raise invalid("requests", f"A batch may have {MAX_MESSAGE_REQUESTS} requests.")
        asked = parse_part(BatchedMessage, request if isinstance(request, dict) else {}, where)
        if (digest := hashlib.blake2b(asked.custom_id.encode(), digest_size=16).digest()) in self._digests:
            raise invalid(f"{where}.custom_id", f"`{where}` repeats the custom_id {quoted(asked.custom_id)}.")
        self._digests.add(digest)
        line = {"custom_id": asked.custom_id, "url": "/v1/messages", "body": asked.params}
        # ijson returns fractions as `Decimal`. In its float mode, it would reject long integers.
        return json.dumps(line, ensure_ascii=False, separators=(",", ":"), default=float).encode() + b"\n"
