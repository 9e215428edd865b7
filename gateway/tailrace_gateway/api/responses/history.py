"""Finds stored responses, and collects the earlier items that a new response builds on."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from tailrace_gateway.api.common.errors import invalid, quoted
from tailrace_gateway.api.responses.items import (
    ABSENT,
    Item,
    is_lasting,
    message_item,
    response_of,
    stored_item,
    to_store,
    with_ids,
)
from tailrace_gateway.api.responses.renderer import ResponsesRenderer
from tailrace_gateway.errors import ApiError
from tailrace_gateway.offload import offload
from tailrace_gateway.storage.stored_stream import INFLATION, StoredStream
from tailrace_gateway.storage.turns import TurnItems, TurnLink, read_chain, read_items
from tailrace_gateway.streams.stored_streams import StoredStreams
from tailrace_gateway.types import Caller, ConversationVersion, ItemPlace, NewTurn
from tailrace_runtime.database.database import Database
from tailrace_runtime.encoding.json_values import dumps, loads
from tailrace_schemas.api.response_items import InputItem, ItemReference
from tailrace_schemas.records.results import Head

MAX_REFERENCED_RESPONSES = 1024
MAX_EARLIER_USERS = 1024


@dataclass
class History:
    """A conversation's items, and where each is stored."""

    items: list[Item] = field(default_factory=list)
    places: list[ItemPlace] = field(default_factory=list)
    # `offload` takes this size. For stored items, it also approximates their memory use in bytes.
    weight: int = 0
    # The digests of the users whose turns it has.
    users: frozenset[str] = frozenset()
    previous_id: str | None = None
    # This is the previous turn's output, if that is not stored with the turn yet.
    previous_output: bytes | None = None
    conversation: ConversationVersion | None = None

    def extend(self, turn_id: str | None, items: list[Item], first_number: int = 0) -> None:
        for number, item in enumerate(items, first_number):
            if item is not ABSENT:
                self.items.append(item)
                self.places.append(ItemPlace(turn_id, number))

    def followed_by(self, items: list[Item]) -> "History":
        """Return a copy with more items, none of which counts as stored."""
        longer = History(weight=self.weight + len(dumps(items)) * INFLATION, users=self.users)
        longer.extend(None, self.items + items)
        return longer

    def as_turn(self, first_kept: int, sees_images: bool) -> NewTurn:
        """Return the new items to store. `first_kept` is the index of the first that truncation has kept."""
        own = [item for item, place in zip(self.items, self.places, strict=True) if place.turn_id is None]
        own, image_bytes = to_store(own, sees_images)
        first = self.places[first_kept] if first_kept else None
        lasts = any(map(is_lasting, own))
        links = self.previous_id, self.previous_output
        return NewTurn(dumps(own), lasts, *links, first, image_bytes, self.conversation)


class Histories:
    def __init__(self, streams: StoredStreams, database: Database, max_bytes: int) -> None:
        self._streams, self._database, self.max_bytes = streams, database, max_bytes

    async def find(self, response_id: str, caller: Caller, param: str = "id") -> StoredStream:
        stored = await self._streams.find(response_id, caller)
        if stored is None or not stored.start.has_turn:
            code = "previous_response_not_found" if param == "previous_response_id" else "response_not_found"
            message = (
                f"No stored response has the id {quoted(response_id)}. It may have expired or been deleted."
            )
            raise ApiError(404, message, param=param, code=code)
        return stored

    async def size_of(self, response_id: str) -> int:
        """Return about how much memory `input_of` would take."""
        chain = await self._database.read(read_chain, response_id)
        return INFLATION * sum(link.size for link in _needed_turns(chain))

    async def input_of(self, response_id: str, caller: Caller) -> History:
        """Return a stored response's input, with the earlier turns."""
        return await self.through(response_id, caller, lambda _: None)

    async def after(self, stored: StoredStream, caller: Caller, *, truncates: bool = True) -> History:
        """Return all items up to the end of a response that has ended."""
        output = dumps(await _output_of(stored))
        caller.hold_memory(len(output) * INFLATION)
        history = await self.through(stored.start.head.id, caller, lambda kept: kept or output, truncates)
        history.previous_output, history.users = output, stored.users
        return history

    async def through(
        self,
        turn_id: str,
        caller: Caller,
        last_output: Callable[[bytes | None], bytes | None] = lambda kept: kept,
        truncates: bool = True,
    ) -> History:
        """Read a turn and those before it, and count them against the caller's key.

        `last_output` gets the output that is stored with this turn, and returns the one to use.
        """
        chain = await self._database.read(read_chain, turn_id)
        needed = _needed_turns(chain) if truncates else chain
        if (size := sum(link.size for link in needed)) > self.max_bytes:
            raise self.too_large("previous_response_id")
        caller.hold_memory(size * INFLATION)
        turns = await self._database.read(read_items, [link.id for link in needed])
        turns[-1:] = [turn._replace(output=last_output(turn.output)) for turn in turns[-1:]]
        history = await offload(size * INFLATION, join_turns, chain if truncates else [], turns)
        history.previous_id = turn_id
        return history

    def too_large(self, param: str) -> ApiError:
        message = f"The earlier turns hold more than {self.max_bytes} bytes. Start a new conversation."
        return ApiError(413, message, param=param, code="request_too_large")

    async def of_previous(self, response_id: str, caller: Caller) -> History:
        return await self.after(await self._find_ended(response_id, caller, "previous_response_id"), caller)

    async def add_input(
        self, history: History, sent: str | list[InputItem] | None, weight: int, caller: Caller, field: str
    ) -> None:
        """Add the items of a request's field. `weight` is that of its body."""
        history.weight += weight
        if isinstance(sent, str):
            history.extend(None, [message_item("user", [sent])])
        elif sent:
            found: dict[str, Item] = {}
            for response_id, params in (await offload(weight, _references, sent, field)).items():
                found |= await self._referred(response_id, params, caller, history)
            history.extend(None, await offload(weight, _own_items, sent, found, field))
        if len(history.users) > MAX_EARLIER_USERS:
            raise invalid(field, f"A conversation may have the turns of {MAX_EARLIER_USERS} users.")

    async def _referred(
        self, response_id: str, params: dict[str, str], caller: Caller, history: History
    ) -> dict[str, Item]:
        """Return those of a response's own items whose ids `params` has, and add their cost to `history`."""
        stored = await self._find_ended(response_id, caller, next(iter(params.values())))
        history.users |= stored.users
        items = await _output_of(stored)
        if params.keys() - {item["id"] for item in items}:
            own = await self._database.read(read_items, [response_id])
            items += (await offload(sum(len(turn.input or b"") for turn in own), join_turns, [], own)).items
        found = {item["id"]: item for item in items if item["id"] in params}
        caller.hold_memory(weight := len(dumps(found)) * INFLATION)
        history.weight += weight
        return found

    async def _find_ended(self, response_id: str, caller: Caller, param: str) -> StoredStream:
        if not (stored := await self.find(response_id, caller, param)).last:
            raise invalid(param, f"The response {quoted(response_id)} is still running.")
        return stored


async def _output_of(stored: StoredStream) -> list[Item]:
    return await offload(stored.size, output_items, stored.start.head, stored.events or ())


def output_items(head: Head, events: Iterable[Any]) -> list[Item]:
    without_logprobs = (event for event in events if event[1] != "logprobs")
    return list(ResponsesRenderer(head).response_after(without_logprobs)["output"])


def _needed_turns(chain: list[TurnLink]) -> list[TurnLink]:
    """Leave out the turns that truncation has dropped whole."""
    first_turn, _ = _first_kept(chain)
    start = next((index for index, link in enumerate(chain) if link.id == first_turn), 0)
    return [link for link in chain[:start] if link.has_lasting_items] + chain[start:]


def join_turns(chain: list[TurnLink], turns: list[TurnItems]) -> History:
    """Return the turns' input and output, without what the chain's latest truncation has dropped."""
    history, taken, first = History(), set[str](), _first_kept(chain)
    for turn in turns:
        items = with_ids(loads(turn.input or b"[]"), turn.id, taken)
        items += with_ids(loads(turn.output or b"[]"), turn.id, taken)
        history.weight += (len(turn.input or b"") + len(turn.output or b"")) * INFLATION
        if turn.id == first.turn_id:
            history.extend(turn.id, items[: first.number])
            kept = [index for index, item in enumerate(history.items) if is_lasting(item)]
            history.items = [history.items[index] for index in kept]
            history.places = [history.places[index] for index in kept]
            history.extend(turn.id, items[first.number :], first.number)
        else:
            history.extend(turn.id, items)
    return history


def _first_kept(chain: list[TurnLink]) -> ItemPlace:
    """Return where the latest truncation begins. It has dropped all that the earlier ones have."""
    places = (ItemPlace(link.first_turn, link.first_item or 0) for link in reversed(chain) if link.first_turn)
    return next(places, ItemPlace(None, 0))


def _references(sent: list[InputItem], field: str) -> dict[str, dict[str, str]]:
    """Group the referenced item ids by response id, and map each to the request field that names it."""
    wanted: dict[str, dict[str, str]] = {}
    for index, item in enumerate(sent):
        if not isinstance(item, ItemReference):
            continue
        param = f"{field}[{index}].id"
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


def _own_items(sent: list[InputItem], referred: dict[str, Item], field: str) -> list[Item]:
    items = []
    for index, item in enumerate(sent):
        if not isinstance(item, ItemReference):
            if stored := stored_item(item, f"{field}[{index}]"):
                items.append(stored)
        elif item.id in referred:
            items.append(referred[item.id])
        else:
            raise _no_item(item.id, f"{field}[{index}].id")
    return items


def _no_item(item_id: str, param: str) -> ApiError:
    return ApiError(404, f"No stored item has the id {quoted(item_id)}.", param=param, code="item_not_found")
