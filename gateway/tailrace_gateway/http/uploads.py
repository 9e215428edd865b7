"""Streams request bodies that are too large for memory."""

import asyncio
import contextlib
import hashlib
from collections.abc import AsyncIterator, Awaitable, Callable

from aiohttp import BodyPartReader, web
from aiohttp.http_exceptions import HttpProcessingError

from tailrace_gateway.api.common.operations import FormField
from tailrace_gateway.errors import ApiError
from tailrace_gateway.http.bodies import CHUNK_BYTES, READ_TIMEOUT_S, check_size

# This limits a whole upload, even one that keeps sending data.
LONGEST_UPLOAD_S = 3600


class RequestUpload:
    def __init__(self, request: web.Request) -> None:
        self._request, self._size, self.hash = request, 0, hashlib.sha256()
        self._give_up_at = asyncio.get_running_loop().time() + LONGEST_UPLOAD_S

    def chunks(self, max_bytes: int) -> AsyncIterator[bytes]:
        check_size(self._request.content_length or 0, max_bytes)
        return self._read(self._request.content.read, max_bytes)

    async def fields(self, max_bytes: int) -> AsyncIterator[FormField]:
        if self._request.content_type != "multipart/form-data":
            raise ApiError(400, "The request body must be `multipart/form-data`.", code="invalid_value")
        check_size(self._request.content_length or 0, max_bytes)
        async with self._reading():
            form = await self._request.multipart()
        while True:
            async with self._reading():
                part = await form.next()
            if part is None:
                return
            if not isinstance(part, BodyPartReader) or not part.name:
                raise ApiError(400, "Each part of the form needs a name.", code="invalid_value")
            yield FormField(part.name, part.filename, self._read(part.read_chunk, max_bytes))

    async def _read(self, read: Callable[[int], Awaitable[bytes]], max_bytes: int) -> AsyncIterator[bytes]:
        while True:
            async with self._reading():
                chunk = await read(CHUNK_BYTES)
            if not chunk:
                return
            self._size += len(chunk)
            check_size(self._size, max_bytes)
            self.hash.update(chunk)
            yield chunk

    @contextlib.asynccontextmanager
    async def _reading(self) -> AsyncIterator[None]:
        seconds_left = self._give_up_at - asyncio.get_running_loop().time()
        try:
            async with asyncio.timeout(min(READ_TIMEOUT_S, seconds_left)):
                yield
        except TimeoutError:
            message = f"The upload paused for {READ_TIMEOUT_S} s, or took more than {LONGEST_UPLOAD_S} s."
            raise ApiError(408, message) from None
        except (web.RequestPayloadError, HttpProcessingError, ValueError, RuntimeError):
            raise ApiError(400, "The request body is damaged, or cut short.", code="invalid_value") from None
