"""Request bodies: bounded in size, values, depth and time, and counted against their key."""

import asyncio
import codecs
from collections.abc import Callable
from typing import Any

from aiohttp import web

from tailrace_gateway.api.common.operations import JsonBody
from tailrace_gateway.errors import ApiError
from tailrace_gateway.offload import offload
from tailrace_runtime.json.extent import Extent
from tailrace_runtime.json.values import loads, loads_slowly

MAX_DEPTH = 64
READ_TIMEOUT_S = 60
# orjson holds the GIL for some tens of milliseconds to build so many.
MOST_VALUES_AT_ONCE = 1 << 16


async def read_body(request: web.Request, max_bytes: int, hold_memory: Callable[[int], None]) -> JsonBody:
    text = await _receive(request, max_bytes, hold_memory)
    extent = await offload(len(text), Extent().add, text)
    if extent.excess:
        raise _too_large(f"The request body holds {extent.excess}.")
    hold_memory(extent.footprint - len(text))
    fields = await offload(extent.footprint, parse_body, text, extent.heavy_values)
    # Only now, since the depth of what is no JSON means nothing.
    if extent.depth > MAX_DEPTH:
        raise _invalid(f"The request body is nested more than {MAX_DEPTH} deep.")
    return JsonBody(fields, extent.footprint)


def parse_body(text: bytes, heavy_values: int = 0) -> dict[str, Any]:
    parse = loads if heavy_values <= MOST_VALUES_AT_ONCE else loads_slowly
    try:
        body = parse(text.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise _invalid(f"The request body is not valid JSON: {error}.") from None
    if not isinstance(body, dict):
        raise _invalid("The request body must be a JSON object.")
    return body


async def _receive(request: web.Request, max_bytes: int, hold_memory: Callable[[int], None]) -> bytes:
    too_long = f"The request body is over {max_bytes} bytes."
    if (request.content_length or 0) > max_bytes:
        raise _too_large(too_long)
    chunks, size = [], 0
    try:
        async with asyncio.timeout(READ_TIMEOUT_S):
            while chunk := await request.content.readany():
                size += len(chunk)
                if size > max_bytes:
                    raise _too_large(too_long)
                hold_memory(len(chunk))
                chunks.append(chunk)
    except TimeoutError:
        raise ApiError(408, f"The request body did not arrive within {READ_TIMEOUT_S} s.") from None
    except web.RequestPayloadError:
        raise _invalid("The request body is damaged, or does not match its Content-Encoding.") from None
    return await offload(size, b"".join, chunks)


def _too_large(message: str) -> ApiError:
    return ApiError(413, message, code="request_too_large")


def _invalid(message: str) -> ApiError:
    return ApiError(400, message, code="invalid_json")
