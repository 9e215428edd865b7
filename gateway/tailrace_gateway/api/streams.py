"""`/v1/streams`: resumes and cancels streams that were started with `Tailrace-Resumable`."""

from tailrace_gateway.api.common.errors import event_error, invalid, quoted
from tailrace_gateway.api.common.operations import ApiRequest, Operation, Outcome, Replay
from tailrace_gateway.errors import ApiError
from tailrace_gateway.storage.stored_stream import StoredStream
from tailrace_gateway.streams.stored_streams import StoredStreams
from tailrace_schemas.api.events import ANY_EVENTS
from tailrace_schemas.api.streams import EndedStream
from tailrace_schemas.records.clean import CANCELLED


class StreamsApi:
    def __init__(self, stored_streams: StoredStreams) -> None:
        self._stored_streams = stored_streams

    def operations(self) -> list[Operation]:
        path = "/v1/streams/{id}"
        return [
            Operation("GET", path, self.resume_stream, None, events=ANY_EVENTS, headers=("Last-Event-ID",)),
            Operation("DELETE", path, self.cancel_stream, EndedStream),
        ]

    async def resume_stream(self, request: ApiRequest) -> Outcome:
        """Read a resumable stream, live or finished, from its start or after `Last-Event-ID`."""
        last = request.headers.get("Last-Event-ID", "").strip()
        if last and not (last.isascii() and last.isdigit() and len(last) <= 18):
            raise invalid(
                "Last-Event-ID", f"`Last-Event-ID` is the number in an `id:` line, not {quoted(last)}."
            )
        stored = await self._find(request)
        request.caller.hold_memory(stored.footprint)
        return Replay(stored, int(last) + 1 if last else 0)

    async def cancel_stream(self, request: ApiRequest) -> Outcome:
        """Cancel a resumable stream. Its output so far can still be read."""
        stored = await self._stored_streams.cancel(await self._find(request))
        status = "completed"
        if stored.last and stored.last.is_error:
            status = "cancelled" if event_error(stored.last.payload).code == CANCELLED else "failed"
        return {"id": stored.start.head.id, "object": "stream", "status": status}

    async def _find(self, request: ApiRequest) -> StoredStream:
        stream_id = request.path["id"]
        stored = await self._stored_streams.find(stream_id, request.caller)
        if stored is None or not stored.start.resumable:
            message = f"No resumable stream has the id {quoted(stream_id)}. It may have expired."
            raise ApiError(404, message, param="id", code="stream_not_found")
        return stored
