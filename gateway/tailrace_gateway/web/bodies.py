"""Request bodies: bounded in size, depth and time, and safe to write to Kafka."""

import asyncio
import codecs
import json
import math
from typing import Any, NoReturn

import orjson
from aiohttp import web

from tailrace_gateway.errors import ApiError

MAX_DEPTH = 64
READ_TIMEOUT_S = 60
# All the bodies in memory together may be this many times the largest one.
BODIES_IN_MEMORY = 32
_BEYOND_64_BITS = float(1 << 63)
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
    raw = raw.removeprefix(codecs.BOM_UTF8)
    try:
        body = orjson.loads(raw)
    except orjson.JSONDecodeError as error:
        if "surrogate" not in error.msg:
            raise _invalid(f"The request body is not valid JSON: {error}.") from None
        body = _parse_exactly(raw)
    if not isinstance(body, dict):
        raise _invalid("The request body must be a JSON object.")
    return _parse_exactly(raw) if _check_depth(body) else body


def _check_depth(body: dict[str, Any]) -> bool:
    """Returns whether a number may have been a long integer, which orjson rounds."""
    level: list[Any] = [body]
    rounded = False
    for _ in range(MAX_DEPTH):
        values = [value for item in level for value in (item.values() if type(item) is dict else item)]
        kinds = set(map(type, values))
        if float in kinds:
            rounded = rounded or any(
                type(value) is float and abs(value) >= _BEYOND_64_BITS for value in values
            )
        if dict not in kinds and list not in kinds:
            return rounded
        level = [value for value in values if type(value) is dict or type(value) is list]
    raise _invalid(f"The request body is nested more than {MAX_DEPTH} deep.")


def _parse_exactly(raw: bytes) -> Any:
    """Keeps long integers. Half a surrogate pair, as from a client that cut a string, becomes U+FFFD."""
    try:
        body = json.loads(raw.decode(), parse_constant=_refuse, parse_float=_float, parse_int=_int)
        text = json.dumps(body, ensure_ascii=False)
        return json.loads(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
    except (ValueError, RecursionError) as error:
        raise _invalid(f"The request body is not valid JSON: {error}.") from None


def _float(text: str) -> float:
    return number if math.isfinite(number := float(text)) else _refuse(text)


def _int(text: str) -> int:
    _float(text)
    return int(text)


def _refuse(text: str) -> NoReturn:
    raise ValueError(f"{text[:40]} is not a finite number")


def _invalid(message: str) -> ApiError:
    return ApiError(400, message, code="invalid_json")
