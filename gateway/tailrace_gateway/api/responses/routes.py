"""`/v1/responses`."""

from tailrace_gateway.api.common.errors import invalid
from tailrace_gateway.api.common.operations import ApiRequest, Operation, Outcome, Replay, answer_so_far
from tailrace_gateway.api.common.validation import parse
from tailrace_gateway.api.responses.create import ResponseCreator
from tailrace_gateway.api.responses.history import Histories
from tailrace_gateway.api.responses.listing import page_of_items
from tailrace_gateway.offload import offload
from tailrace_gateway.storage.stored_stream import StoredStream
from tailrace_gateway.streams.stored_streams import StoredStreams
from tailrace_schemas.api.events import RESPONSE_EVENTS
from tailrace_schemas.api.responses import (
    CompactedResponse,
    CompactRequest,
    DeletedResponse,
    InputItemsQuery,
    InputTokenCount,
    ItemList,
    Response,
    ResponseRequest,
    RetrieveQuery,
)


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
            Operation(
                "POST",
                f"{path}/compact",
                creator.compact_response,
                CompactedResponse,
                (CompactRequest,),
                has_input=True,
            ),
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
        return answer_so_far(stored)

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
        return answer_so_far(await self._stored_streams.cancel(stored))

    async def list_input_items(self, request: ApiRequest) -> Outcome:
        """List a response's input items, including those of earlier turns."""
        query = parse(InputItemsQuery, dict(request.query))
        stored = await self._find_to_read(request)
        history = await self._histories.input_of(stored.start.head.id, request.caller)
        return await offload(history.weight, page_of_items, history.items, query)

    async def _find_to_read(self, request: ApiRequest) -> StoredStream:
        stored = await self._histories.find(request.path["id"], request.caller)
        request.caller.hold_memory(stored.footprint)
        return stored
