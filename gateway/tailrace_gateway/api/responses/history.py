"""Finds stored responses, and gathers the items that a new one continues.

Each response keeps all of its input, earlier turns included. So continuing one takes a single look-up, and
works after the turns before it were deleted or have expired.
"""

from tailrace_gateway.api.common.errors import invalid, quoted
from tailrace_gateway.api.responses.items import Item, message_item, response_of, stored_item, with_ids
from tailrace_gateway.api.responses.renderer import ResponsesRenderer
from tailrace_gateway.errors import ApiError
from tailrace_gateway.streams.hub import Hub
from tailrace_gateway.streams.results.store import Stored
from tailrace_gateway.types import Caller
from tailrace_schemas.api.responses import ItemReference, ResponseRequest

MAX_REFERENCED_RESPONSES = 1024


async def find(response_id: str, caller: Caller, hub: Hub, param: str = "id") -> Stored:
    stored = await hub.kept.find(response_id, caller)
    if stored is None or stored.start.head.api != "responses" or "input" not in stored.start.context:
        code = "previous_response_not_found" if param == "previous_response_id" else "response_not_found"
        message = f"No stored response has the id {quoted(response_id)}. It may have expired or been deleted."
        raise ApiError(404, message, param=param, code=code)
    return stored


def input_items(stored: Stored) -> list[Item]:
    return with_ids(stored.start.context["input"], stored.start.head.id)


async def gather_items(asked: ResponseRequest, caller: Caller, hub: Hub) -> list[Item]:
    items: list[Item] = []
    if asked.previous_response_id:
        items = await _all_items(asked.previous_response_id, caller, hub, "previous_response_id")
    if isinstance(asked.input, str):
        return [*items, message_item("user", [asked.input])]
    references = _References(caller, hub)
    for index, item in enumerate(asked.input or ()):
        if isinstance(item, ItemReference):
            items.append(await references.resolve(item.id, f"input[{index}].id"))
        elif stored := stored_item(item, f"input[{index}]"):
            items.append(stored)
    return items


async def _all_items(response_id: str, caller: Caller, hub: Hub, param: str) -> list[Item]:
    stored = await find(response_id, caller, hub, param)
    if stored.events is None:
        raise invalid(param, f"The response {quoted(response_id)} is still running.")
    return [*input_items(stored), *ResponsesRenderer(stored.start.head).whole(stored.events)["output"]]


class _References:
    def __init__(self, caller: Caller, hub: Hub) -> None:
        self._caller, self._hub = caller, hub
        self._read: set[str] = set()
        self._items: dict[str, Item] = {}
        self._used: set[str] = set()

    async def resolve(self, item_id: str, param: str) -> Item:
        # Repeats would let a small request spell out a huge prompt.
        if item_id in self._used:
            raise invalid(param, f"The item {quoted(item_id)} is referred to twice.")
        self._used.add(item_id)
        response_id = response_of(item_id)
        if response_id and response_id not in self._read:
            self._read.add(response_id)
            if len(self._read) > MAX_REFERENCED_RESPONSES:
                raise invalid(param, f"Items may come from {MAX_REFERENCED_RESPONSES} responses at most.")
            items = await _all_items(response_id, self._caller, self._hub, param)
            self._items |= {item["id"]: item for item in items if response_of(item["id"]) == response_id}
        if item_id not in self._items:
            raise ApiError(
                404, f"No stored item has the id {quoted(item_id)}.", param=param, code="item_not_found"
            )
        return self._items[item_id]
