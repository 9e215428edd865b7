"""Lists of items, as responses and conversations show them."""

from typing import Any

from tailrace_gateway.api.common.errors import invalid, quoted
from tailrace_gateway.api.common.wire import page
from tailrace_gateway.api.responses.items import Item
from tailrace_schemas.api.responses import InputItemsQuery


def item_list(items: list[Item], has_more: bool = False) -> dict[str, Any]:
    # OpenAI's SDK requires the first and last ids to be strings, even for an empty page.
    return {"object": "list", **page(items, has_more, no_id="")}


def page_of_items(items: list[Item], query: InputItemsQuery) -> dict[str, Any]:
    if query.order == "desc":
        items.reverse()
    if query.after:
        ids = [item["id"] for item in items]
        if query.after not in ids:
            raise invalid("after", f"No item of this list has the id {quoted(query.after)}.")
        items = items[ids.index(query.after) + 1 :]
    return item_list(items[: query.limit], len(items) > query.limit)
