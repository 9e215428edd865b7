"""Writes answers that are not streamed."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator
from functools import partial
from typing import Any

from aiohttp import web

from tailrace_gateway.api.common.operations import Download
from tailrace_gateway.offload import LARGE_BYTES, in_thread
from tailrace_gateway.types import Caller
from tailrace_runtime.encoding.records import encode

_JSON = {"Content-Type": "application/json"}


def json_response(body: dict[str, Any], status: int = 200) -> web.Response:
    """Build the response for a small body. Use `send_json` for one that may be large."""
    return web.Response(status=status, body=encode(body), headers=_JSON)


def uncached_json(body: dict[str, Any]) -> web.Response:
    return web.Response(body=encode(body), headers=_JSON | {"Cache-Control": "no-store"})


async def send_json(
    request: web.Request, pieces: Iterator[bytes], size: int, caller: Caller, stall_timeout: float
) -> web.StreamResponse:
    """Send about `size` bytes of JSON. A large answer is rendered in a thread, at the client's pace."""
    if size <= LARGE_BYTES:
        return web.Response(body=b"".join(pieces), headers=_JSON)
    response, held = web.StreamResponse(headers=_JSON), 0
    while request.method != "HEAD" and (piece := await in_thread(partial(next, pieces, b""))):
        if len(piece) > held:
            caller.hold_memory(len(piece) - held)
            held = len(piece)
        await response.prepare(request)
        for start in range(0, len(piece), LARGE_BYTES):
            async with unless_stalled(request, stall_timeout):
                await response.write(piece[start : start + LARGE_BYTES])
    return response


async def send_download(request: web.Request, download: Download, stall_timeout: float) -> web.StreamResponse:
    """Send a file with headers that make a browser save it, and never render a user's content."""
    headers = {"Content-Type": "application/octet-stream", "X-Content-Type-Options": "nosniff"}
    response = web.StreamResponse(headers=headers)
    response.content_length = download.size
    await response.prepare(request)
    if request.method != "HEAD":
        async for chunk in download.chunks:
            async with unless_stalled(request, stall_timeout):
                await response.write(chunk)
    return response


@contextlib.asynccontextmanager
async def unless_stalled(request: web.Request, seconds: float) -> AsyncIterator[None]:
    """Disconnect the client if it does not accept the block's writes within `seconds`."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        if request.transport:
            request.transport.abort()
        raise ConnectionResetError from None
