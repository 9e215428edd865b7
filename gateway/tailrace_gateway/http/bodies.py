"""Reads request bodies within limits on size, values, depth and time, and charges their memory to the key."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any

from aiohttp import web

from tailrace_gateway.api.common.operations import JsonBody
from tailrace_gateway.errors import ApiError
from tailrace_gateway.offload import TEXT_SPEEDUP, offload
from tailrace_runtime.encoding.json_size import MAX_DEPTH, JsonSize
from tailrace_runtime.encoding.json_values import loads, loads_slowly
from tailrace_runtime.encoding.text import as_utf8

CHUNK_BYTES = 128 << 10
READ_TIMEOUT_S = 60
# orjson holds the GIL for tens of milliseconds to parse this much, so larger bodies use `loads_slowly`.
MOST_HEAVY_VALUES_AT_ONCE = 1 << 16
MOST_VALUES_AT_ONCE = 1 << 19
MOST_BYTES_AT_ONCE = 8 << 20


async def read_body(request: web.Request, max_bytes: int, hold_memory: Callable[[int], None]) -> JsonBody:
    check_size(request.content_length or 0, max_bytes)
    return await read_json(request.content.iter_chunked(CHUNK_BYTES), max_bytes, hold_memory)


async def read_json(
    chunks: AsyncIterator[bytes], max_bytes: int, hold_memory: Callable[[int], None]
) -> JsonBody:
    extent = JsonSize()
    text = await _receive(chunks, max_bytes, extent, hold_memory)
    weight = extent.footprint - extent.size + extent.size // TEXT_SPEEDUP
    is_huge = (
        extent.heavy_values > MOST_HEAVY_VALUES_AT_ONCE
        or extent.values > MOST_VALUES_AT_ONCE
        or extent.size > MOST_BYTES_AT_ONCE
    )
    fields = await offload(weight, parse_body, text, loads_slowly if is_huge else loads)
    # Depth is checked after parsing, because it is meaningless for invalid JSON.
    if extent.depth > MAX_DEPTH:
        raise _invalid(f"The request body is nested more than {MAX_DEPTH} deep.")
    return JsonBody(fields, weight)


def parse_body(text: bytes, parse: Callable[[bytes], Any] = loads) -> dict[str, Any]:
    try:
        body = parse(text)
    except ValueError as error:
        raise _invalid(f"The request body is not valid JSON: {error}.") from None
    if not isinstance(body, dict):
        raise _invalid("The request body must be a JSON object.")
    return body


async def _receive(
    arriving: AsyncIterator[bytes], max_bytes: int, extent: JsonSize, hold_memory: Callable[[int], None]
) -> bytes:
    """Read the body and measure it as it arrives, so that an oversized one is rejected before parsing."""
    chunks = []
    try:
        async with asyncio.timeout(READ_TIMEOUT_S):
            async for chunk in as_utf8(arriving):
                held = extent.footprint
                check_size(extent.add(chunk).size, max_bytes)
                if extent.excess:
                    raise ApiError(413, f"The request body holds {extent.excess}.", code="request_too_large")
                hold_memory(extent.footprint - held)
                chunks.append(chunk)
                if len(chunk) >= CHUNK_BYTES // 2:
                    # More data is probably buffered, so the next read would not yield to other tasks.
                    await asyncio.sleep(0)
    except TimeoutError:
        raise ApiError(408, f"The request body did not arrive within {READ_TIMEOUT_S} s.") from None
    except UnicodeError:
        raise _invalid("The request body is not text.") from None
    except web.RequestPayloadError:
        raise _invalid("The request body is damaged, or does not match its Content-Encoding.") from None
    return await offload(extent.size // TEXT_SPEEDUP, b"".join, chunks)


def check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise ApiError(413, f"The request body is over {max_bytes} bytes.", code="request_too_large")


def _invalid(message: str) -> ApiError:
    return ApiError(400, message, code="invalid_json")
