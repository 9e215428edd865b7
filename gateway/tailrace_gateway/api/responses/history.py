"""Finds stored responses, and collects the earlier items that a new response builds on.

Each response stores all of its input, including earlier turns. So continuing one takes a single lookup, and
works after the turns before it were deleted or have expired.
"""

import asyncio
from collections.abc import Container
from typing import NamedTuple

from tailrace_gateway.api.common.errors import invalid, quoted
from tailrace_gateway.api.responses.items import Item, message_item, response_of, stored_item, with_ids
from tailrace_gateway.api.responses.renderer import ResponsesRenderer
from tailrace_gateway.errors import ApiError
from tailrace_gateway.offload import offload
from tailrace_gateway.streams.results.stored import INFLATION, StoredStream
from tailrace_gateway.streams.stored_streams import StoredStreams
from tailrace_gateway.types import Caller
from tailrace_runtime.encoding.json_values import dumps
from tailrace_schemas.api.responses import InputItem, ItemReference, ResponseRequest

MAX_REFERENCED_RESPONSES = 1024


async def find(response_id: str, caller: Caller, streams: StoredStreams, param: str = "id") -> StoredStream:
    stored = await streams.find(response_id, caller)
    if stored is None or stored.start.head.api != "responses" or "input" not in stored.start.context:
        code = "previous_response_not_found" if param == "previous_response_id" else "response_not_found"
        message = f"No stored response has the id {quoted(response_id)}. It may have expired or been deleted."
        raise ApiError(404, message, param=param, code=code)
    return stored


def input_items(stored: StoredStream) -> list[Item]:
    return with_ids(stored.start.context["input"], stored.start.head.id)


class History(NamedTuple):
    items: list[Item]
    # `offload` takes this size. For stored items, it also approximates their memory use in bytes.
    weight: int


async def gather_items(
    asked: ResponseRequest, body_weight: int, caller: Caller, streams: StoredStreams
) -> History:
    earlier = _EarlierItems(caller, streams)
    items: list[Item] = []
    if asked.previous_response_id:
        items = await earlier.read(asked.previous_response_id, "previous_response_id")
    if isinstance(asked.input, str):
        items.append(message_item("user", [asked.input]))
    elif asked.input:
        wanted = await offload(body_weight, _references, asked.input)
        found: dict[str, Item] = {}
        for response_id, params in wanted.items():
            first_param = next(iter(params.values()))
            found |= {item["id"]: item for item in await earlier.read(response_id, first_param, params)}
        items += await offload(body_weight, _own_items, asked.input, found)
    return History(items, body_weight + earlier.weight)


class _EarlierItems:
    """Reads items from stored responses, and counts them against the caller's key."""

    def __init__(self, caller: Caller, streams: StoredStreams) -> None:
        self._caller, self._streams = caller, streams
        self.weight = 0

    async def read(self, response_id: str, param: str, only: Container[str] | None = None) -> list[Item]:
        stored = await find(response_id, self._caller, self._streams, param)
        if not stored.last:
            raise invalid(param, f"The response {quoted(response_id)} is still running.")
        items, weight = await offload(stored.size, _history_of, stored, only)
        self._caller.hold_memory(weight)
        self.weight += weight
        # Yield to the event loop: there may be a thousand responses, each too small to be offloaded.
        await asyncio.sleep(0)
        return items


def _history_of(stored: StoredStream, only: Container[str] | None) -> History:
    events = ((choice, kind, payload) for choice, kind, payload in stored.events or () if kind != "logprobs")
    items = [*input_items(stored), *ResponsesRenderer(stored.start.head).response_after(events)["output"]]
    if only is not None:
        items = [item for item in items if item["id"] in only]
    return History(items, len(dumps(items)) * INFLATION)


def _references(sent: list[InputItem]) -> dict[str, dict[str, str]]:
    """Group the referenced item ids by response id, and map each to the request field that names it."""
    wanted: dict[str, dict[str, str]] = {}
    for index, item in enumerate(sent):
        if not isinstance(item, ItemReference):
            continue
        param = f"input[{index}].id"
        if not (response_id := response_of(item.id)):
            raise _no_item(item.id, param)
        params = wanted.setdefault(response_id, {})
        # Repeated references would let a small request expand to a huge prompt.
        if item.id in params:
            raise invalid(param, f"The item {quoted(item.id)} is referred to twice.")
        if len(wanted) > MAX_REFERENCED_RESPONSES:
            raise invalid(param, f"Items may come from {MAX_REFERENCED_RESPONSES} responses at most.")
        params[item.id] = param
    return wanted


def _own_items(sent: list[InputItem], referred: dict[str, Item]) -> list[Item]:
    items = []
    for index, item in enumerate(sent):
        if not isinstance(item, ItemReference):
            if stored := stored_item(item, f"input[{index}]"):
                items.append(stored)
        elif item.id in referred:
            items.append(referred[item.id])
        else:
            raise _no_item(item.id, f"input[{index}].id")
    return items


def _no_item(item_id: str, param: str) -> ApiError:
    return ApiError(404, f"No stored item has the id {quoted(item_id)}.", param=param, code="item_not_found")
