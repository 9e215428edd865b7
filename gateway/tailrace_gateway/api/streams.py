"""`/v1/streams`: resumes and cancels what was started with `Tailrace-Resumable`."""

from aiohttp import web

from tailrace_gateway.api.common.errors import invalid, quoted
from tailrace_gateway.api.common.operations import Operation
from tailrace_gateway.api.common.wire import json_response
from tailrace_gateway.errors import ApiError
from tailrace_gateway.ports import CORE, Stored
from tailrace_schemas.api.streams import EndedStream
from tailrace_schemas.clean import CANCELLED


async def resume_stream(request: web.Request) -> web.StreamResponse:
    """Read a resumable stream, live or finished, from its start or after `Last-Event-ID`."""
    last = request.headers.get("Last-Event-ID", "").strip()
    if last and not (last.isascii() and last.isdigit() and len(last) <= 18):
        raise invalid("Last-Event-ID", f"`Last-Event-ID` is the number in an `id:` line, not {quoted(last)}.")
    return await request.app[CORE].follow(request, await _find(request), int(last) + 1 if last else 0)


async def cancel_stream(request: web.Request) -> web.Response:
    """Cancel a resumable stream. What it said so far can still be read."""
    stored = await request.app[CORE].cancel(await _find(request))
    status = "completed"
    if stored.events and stored.events[-1][1] == "error":
        status = "cancelled" if stored.events[-1][2]["code"] == CANCELLED else "failed"
    return json_response({"id": stored.start.head.id, "object": "stream", "status": status})


async def _find(request: web.Request) -> Stored:
    stream_id = request.match_info["id"]
    stored = await request.app[CORE].stored(request, stream_id)
    if stored is None or not stored.start.resumable:
        message = f"No resumable stream has the id {quoted(stream_id)}. It may have expired."
        raise ApiError(404, message, param="id", code="stream_not_found")
    return stored


OPERATIONS = [
    Operation("GET", "/v1/streams/{id}", resume_stream, None, streams=True, headers=("Last-Event-ID",)),
    Operation("DELETE", "/v1/streams/{id}", cancel_stream, EndedStream),
]
