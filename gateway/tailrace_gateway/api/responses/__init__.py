"""`/v1/responses`."""

from typing import Any

from tailrace_gateway.api.common.errors import invalid, quoted
from tailrace_gateway.api.common.operations import ApiRequest, Operation, Outcome, Replay, WholeAnswer
from tailrace_gateway.api.common.validation import parse
from tailrace_gateway.api.common.wire import page
from tailrace_gateway.api.responses.create import ResponseCreator
from tailrace_gateway.api.responses.history import Histories
from tailrace_gateway.api.responses.items import Item
from tailrace_gateway.offload import offload
from tailrace_gateway.storage.stored_stream import StoredStream
from tailrace_gateway.streams.stored_streams import StoredStreams
from tailrace_schemas.api.events import RESPONSE_EVENTS
from tailrace_schemas.api.responses import (
    DeletedResponse,
    InputItemsQuery,
    InputTokenCount,
    ItemList,
    Response,
    ResponseRequest,
    RetrieveQuery,
)
from tailrace_schemas.records.clean import Event


class ResponsesApi:
    def __init__(self, creator: ResponseCreator, histories: Histories, stored_streams: StoredStreams) -> None:
        self._creator = creator
        self._histories = histories
        self._stored_streams = stored_streams

    def operations(self) -> list[Operation]:
        creator, path = self._creator, "/v1/responses"
        one, bodies, events = f"{path}/{{id}}", (ResponseRequest,), RESPONSE_EVENTS
        return [
            Operation(
                "POST",
                path,
                creator.create_response,
                Response,
                bodies,
                events=events,
                prepare=creator.prepare,
            ),
            Operation(
                "POST",
                f"{path}/input_tokens",
                creator.count_input_tokens,
                InputTokenCount,
                bodies,
                counts_tokens=True,
            ),
            Operation("POST", f"{path}/compact", compact_response, None),
            Operation("GET", one, self.retrieve_response, Response, query=RetrieveQuery, events=events),
            Operation("DELETE", one, self.delete_response, DeletedResponse),
            Operation("POST", f"{one}/cancel", self.cancel_response, Response),
            Operation("GET", f"{one}/input_items", self.list_input_items, ItemList, query=InputItemsQuery),
        ]

    async def retrieve_response(self, request: ApiRequest) -> Outcome:
        """Get a stored response, or stream its events, live or finished."""
        query = parse(RetrieveQuery, dict(request.query))
        stored = await self._find_to_read(request)
        if query.stream:
            return Replay(stored, query.starting_after + 1)
        return _whole(stored)

    async def delete_response(self, request: ApiRequest) -> Outcome:
        """Delete a stored response, and cancel it if it still runs."""
        stored = await self._histories.find(request.path["id"], request.caller)
        await self._stored_streams.delete(stored)
        return {"id": stored.start.head.id, "object": "response", "deleted": True}

    async def cancel_response(self, request: ApiRequest) -> Outcome:
        """Cancel a background response, unless it has already ended."""
        stored = await self._histories.find(request.path["id"], request.caller)
        if not stored.start.background:
            raise invalid(
                "id", "Only a background response can be cancelled. For others, close the connection."
            )
        return _whole(await self._stored_streams.cancel(stored))

    async def list_input_items(self, request: ApiRequest) -> Outcome:
        """List a response's input items, including those of earlier turns."""
        query = parse(InputItemsQuery, dict(request.query))
        stored = await self._find_to_read(request)
        history = await self._histories.input_of(stored.start.head.id, request.caller)
        return await offload(history.weight, _page_of_items, history.items, query)

    async def _find_to_read(self, request: ApiRequest) -> StoredStream:
        stored = await self._histories.find(request.path["id"], request.caller)
        request.caller.hold_memory(stored.footprint)
        return stored


def _page_of_items(items: list[Item], query: InputItemsQuery) -> dict[str, Any]:
    if query.order == "desc":
        items.reverse()
    if query.after:
        ids = [item["id"] for item in items]
        if query.after not in ids:
            raise invalid("after", f"The response has no input item with the id {quoted(query.after)}.")
        items = items[ids.index(query.after) + 1 :]
    # OpenAI's SDK requires the first and last ids to be strings, even for an empty page.
    return {"object": "list", **page(items[: query.limit], len(items) > query.limit, no_id="")}


async def compact_response(request: ApiRequest) -> Outcome:
    """Fail with a 400, because compaction is not supported."""
    raise invalid(None, "Compaction is not supported. Shorten `input`, or set `truncation`.", "unsupported")


def _whole(stored: StoredStream) -> Outcome:
    so_far: list[Event] = [] if stored.is_waiting else [(0, "start", None)]
    return WholeAnswer(stored.start.head, [stored.events or so_far], stored.size)
