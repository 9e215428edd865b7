"""Request bodies: bounded in size, depth and time, and safe to write to Kafka."""

import asyncio
import codecs
from typing import Any

from aiohttp import web

from tailrace_gateway.errors import ApiError
from tailrace_runtime.json.values import loads

MAX_DEPTH = 64
READ_TIMEOUT_S = 60
# All the bodies in memory together may be this many times the largest one.
BODIES_IN_MEMORY = 32
_HELD = web.RequestKey("body_bytes", int)


class Bodies:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._held = 0

    async def read(self, request: web.Request) -> dict[str, Any]:
        if (request.content_length or 0) > self._max_bytes:
            raise self._too_large()
        try:
            async with asyncio.timeout(READ_TIMEOUT_S):
                return parse_body(await self._receive(request))
        except TimeoutError:
            raise ApiError(408, f"The request body did not arrive within {READ_TIMEOUT_S} s.") from None
        except web.RequestPayloadError:
            raise _invalid("The request body is damaged, or does not match its Content-Encoding.") from None

    def release(self, request: web.Request) -> None:
        self._held -= request.pop(_HELD, 0)

    async def _receive(self, request: web.Request) -> bytes:
        chunks, size = [], 0
        while chunk := await request.content.readany():
            chunks.append(chunk)
            self._held += len(chunk)
            size = request[_HELD] = size + len(chunk)
            if size > self._max_bytes:
                raise self._too_large()
            if self._held > BODIES_IN_MEMORY * max(self._max_bytes, 32 << 20):
                raise ApiError(429, "The gateway holds too many large requests.", code="overloaded")
        return b"".join(chunks)

    def _too_large(self) -> ApiError:
        return ApiError(413, f"The request body is over {self._max_bytes} bytes.", code="request_too_large")


def parse_body(raw: bytes) -> dict[str, Any]:
    try:
        body = loads(raw.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise _invalid(f"The request body is not valid JSON: {error}.") from None
    if not isinstance(body, dict):
        raise _invalid("The request body must be a JSON object.")
    _check_depth(body)
    return body


def _check_depth(body: dict[str, Any]) -> None:
    level: list[Any] = [body]
    for _ in range(MAX_DEPTH):
        values = [value for item in level for value in (item.values() if type(item) is dict else item)]
        if not (level := [value for value in values if type(value) is dict or type(value) is list]):
            return
    raise _invalid(f"The request body is nested more than {MAX_DEPTH} deep.")


def _invalid(message: str) -> ApiError:
    return ApiError(400, message, code="invalid_json")
