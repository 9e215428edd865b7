"""`/v1/responses`."""

from typing import Any

from tailrace_gateway.api.common.errors import invalid, quoted
from tailrace_gateway.api.common.operations import Fold, Inquiry, Operation, Outcome, Replay
from tailrace_gateway.api.common.validation import parse
from tailrace_gateway.api.responses.create import count_input_tokens, create_response
from tailrace_gateway.api.responses.history import find, input_items
from tailrace_gateway.offload import offload
from tailrace_gateway.streams.results.stored import Stored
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
from tailrace_schemas.clean import Event


async def retrieve_response(inquiry: Inquiry) -> Outcome:
    """Get a stored response, or stream its events, live or finished."""
    query = parse(RetrieveQuery, dict(inquiry.query))
    stored = await _find_to_read(inquiry)
    if query.stream:
        return Replay(stored, query.starting_after + 1)
    return _whole(stored)


async def delete_response(inquiry: Inquiry) -> Outcome:
    """Delete a stored response, and cancel it if it still runs."""
    stored = await find(inquiry.path["id"], inquiry.caller, inquiry.hub)
    await inquiry.hub.kept.delete(stored)
    return {"id": stored.start.head.id, "object": "response", "deleted": True}


async def cancel_response(inquiry: Inquiry) -> Outcome:
    """Cancel a background response. One that has ended stays as it is."""
    stored = await find(inquiry.path["id"], inquiry.caller, inquiry.hub)
    if not stored.start.background:
        raise invalid("id", "Only a background response can be cancelled. For others, close the connection.")
    return _whole(await inquiry.hub.kept.cancel(stored))


async def list_input_items(inquiry: Inquiry) -> Outcome:
    """List the items that a response was made from, those of earlier turns included."""
    query = parse(InputItemsQuery, dict(inquiry.query))
    stored = await _find_to_read(inquiry)
    return await offload(stored.footprint, _page_of_items, stored, query)


def _page_of_items(stored: Stored, query: InputItemsQuery) -> dict[str, Any]:
    items = input_items(stored)
    if query.order == "desc":
        items.reverse()
    if query.after:
        ids = [item["id"] for item in items]
        if query.after not in ids:
            raise invalid("after", f"The response has no input item with the id {quoted(query.after)}.")
        items = items[ids.index(query.after) + 1 :]
    page = items[: query.limit]
    # OpenAI's SDK demands strings here, also for an empty page.
    first, last = (page[0]["id"], page[-1]["id"]) if page else ("", "")
    return {
        "object": "list",
        "data": page,
        "first_id": first,
        "last_id": last,
        "has_more": len(items) > len(page),
    }


async def compact_response(inquiry: Inquiry) -> Outcome:
    """Always a 400: compaction is not supported."""
    raise invalid(None, "Compaction is not supported. Shorten `input`, or set `truncation`.", "unsupported")


async def _find_to_read(inquiry: Inquiry) -> Stored:
    stored = await find(inquiry.path["id"], inquiry.caller, inquiry.hub)
    inquiry.caller.hold_memory(stored.footprint)
    return stored


def _whole(stored: Stored) -> Outcome:
    so_far: list[Event] = [] if stored.is_waiting else [(0, "start", None)]
    return Fold(stored.start.head, [stored.events or so_far], stored.size)


OPERATIONS = [
    Operation("POST", "/v1/responses", create_response, Response, (ResponseRequest,), events=RESPONSE_EVENTS),
    Operation("POST", "/v1/responses/input_tokens", count_input_tokens, InputTokenCount, (ResponseRequest,)),
    Operation("POST", "/v1/responses/compact", compact_response, None),
    Operation(
        "GET", "/v1/responses/{id}", retrieve_response, Response, query=RetrieveQuery, events=RESPONSE_EVENTS
    ),
    Operation("DELETE", "/v1/responses/{id}", delete_response, DeletedResponse),
    Operation("POST", "/v1/responses/{id}/cancel", cancel_response, Response),
    Operation("GET", "/v1/responses/{id}/input_items", list_input_items, ItemList, query=InputItemsQuery),
]
