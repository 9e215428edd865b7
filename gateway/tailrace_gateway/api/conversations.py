"""`/v1/conversations`."""

import asyncio
import contextlib
from typing import Any

from sqlalchemy import Connection

from tailrace_gateway.api.common.errors import quoted
from tailrace_gateway.api.common.operations import ApiRequest, Operation, Outcome
from tailrace_gateway.api.common.validation import parse
from tailrace_gateway.api.responses.history import Histories, History
from tailrace_gateway.api.responses.items import Item, with_ids
from tailrace_gateway.api.responses.listing import item_list, page_of_items
from tailrace_gateway.errors import ApiError
from tailrace_gateway.limits.keys import Keyring
from tailrace_gateway.offload import offload
from tailrace_gateway.storage import conversations as rows
from tailrace_gateway.storage.conversations import CONVERSATION_PREFIX, ITEMS_PREFIX, ConversationRow
from tailrace_gateway.storage.ids import id_time_ms, is_id, new_id
from tailrace_gateway.storage.stored_stream import INFLATION, StoredStream
from tailrace_gateway.storage.stream_store import StreamStore
from tailrace_gateway.storage.turns import insert_turns, remove_item
from tailrace_gateway.streams.stored_streams import StoredStreams
from tailrace_gateway.types import Caller, ConversationVersion, NewTurn
from tailrace_runtime.clock import now_ms
from tailrace_runtime.database.digests import as_column, owner_digest, user_digests
from tailrace_runtime.encoding.json_values import dumps, loads
from tailrace_schemas.api.conversations import (
    Conversation,
    ConversationRequest,
    ConversationUpdate,
    DeletedConversation,
    NewItems,
)
from tailrace_schemas.api.response_items import InputItem
from tailrace_schemas.api.responses import InputItemsQuery, ItemList, ListedItem

# A change waits for a running response for this many polls, since that may just have been cancelled.
LOCK_POLLS, POLL_INTERVAL_S = 20, 0.1


class ConversationsApi:
    def __init__(
        self, store: StreamStore, stored_streams: StoredStreams, histories: Histories, keyring: Keyring
    ) -> None:
        self._store, self._database, self._stored_streams = store, store.database, stored_streams
        self._histories, self._keyring = histories, keyring

    def operations(self) -> list[Operation]:
        path = "/v1/conversations"
        one, items, item = f"{path}/{{id}}", f"{path}/{{id}}/items", f"{path}/{{id}}/items/{{item_id}}"
        return [
            Operation(
                "POST", path, self.create_conversation, Conversation, (ConversationRequest,), has_input=True
            ),
            Operation("GET", one, self.retrieve_conversation, Conversation),
            Operation("POST", one, self.update_conversation, Conversation, (ConversationUpdate,)),
            Operation("DELETE", one, self.delete_conversation, DeletedConversation),
            Operation("POST", items, self.add_items, ItemList, (NewItems,), has_input=True),
            Operation("GET", items, self.list_items, ItemList, query=InputItemsQuery),
            Operation("GET", item, self.retrieve_item, ListedItem),
            Operation("DELETE", item, self.delete_item, Conversation),
        ]

    async def create_conversation(self, request: ApiRequest) -> Outcome:
        """Create a conversation, which keeps the items of the responses that name it."""
        asked, history = await request.body.parse(ConversationRequest), History()
        turn = await self._new_turn(request, history, asked.items)
        conversation_id = new_id(CONVERSATION_PREFIX)
        # Its id counts as one of its users, so that erasing it finds every response that has read it.
        users = user_digests([conversation_id, request.caller.user, *asked.users]) | history.users
        row = ConversationRow(
            id=conversation_id,
            owner=owner_digest(request.caller.key_name),
            users=as_column(users),
            version=0,
            changed_ms=int(now_ms()),
            last_turn=new_id(ITEMS_PREFIX) if history.items else None,
            response_id=None,
            metadata=dumps(asked.metadata or {}),
        )
        await self._database.write(rows.insert_conversation, row, turn)
        return _shown(row)

    async def retrieve_conversation(self, request: ApiRequest) -> Outcome:
        """Get a conversation, without its items."""
        return _shown(await self._find(request.path["id"], request.caller))

    async def update_conversation(self, request: ApiRequest) -> Outcome:
        """Replace a conversation's metadata."""
        asked = await request.body.parse(ConversationUpdate)
        row = await self._find(request.path["id"], request.caller)
        row = row._replace(metadata=dumps(asked.metadata or {}))
        await self._database.write(rows.set_metadata, row.id, row.metadata, user_digests(asked.users))
        return _shown(row)

    async def delete_conversation(self, request: ApiRequest) -> Outcome:
        """Delete a conversation, and the items that were added without a response."""
        row = await self._find(request.path["id"], request.caller)
        await self._database.write(rows.delete_conversations, [row.id])
        return {"id": row.id, "object": "conversation.deleted", "deleted": True}

    async def add_items(self, request: ApiRequest) -> Outcome:
        """Add items to the end of a conversation."""
        caller, turn_id = request.caller, new_id(ITEMS_PREFIX)
        history = await self.history(request.path["id"], caller, changes=True, truncates=False)
        asked = await request.body.parse(NewItems)
        taken = {item["id"] for item in history.items}
        turn = await self._new_turn(request, history, asked.items)

        def add(connection: Connection) -> None:
            rows.link_turn(connection, turn, turn_id, user_digests([caller.user]) | history.users)
            insert_turns(connection, {turn_id: turn})

        await self._database.write(add)
        return await offload(
            request.body.weight, lambda: item_list(with_ids(loads(turn.input), turn_id, taken))
        )

    async def list_items(self, request: ApiRequest) -> Outcome:
        """List a conversation's items. A response's are there once it has ended."""
        query = parse(InputItemsQuery, dict(request.query))
        history = await self.history(request.path["id"], request.caller, changes=False, truncates=False)
        return await offload(history.weight, page_of_items, history.items, query)

    async def retrieve_item(self, request: ApiRequest) -> Outcome:
        """Get one item of a conversation."""
        history = await self.history(request.path["id"], request.caller, changes=False, truncates=False)
        return history.items[_position(history.items, request.path["item_id"])]

    async def delete_item(self, request: ApiRequest) -> Outcome:
        """Take an item out of a conversation. A response that has it as its output keeps it."""
        row = await self._find(request.path["id"], request.caller)
        history = await self.history(row.id, request.caller, changes=True, truncates=False)
        place = history.places[_position(history.items, request.path["item_id"])]

        def remove(connection: Connection) -> None:
            rows.link_turn(connection, history.as_turn(0, sees_images=True), None, ())
            remove_item(connection, place)

        await self._database.write(remove)
        return _shown(row)

    async def history(
        self, conversation_id: str, caller: Caller, *, changes: bool, truncates: bool = True
    ) -> History:
        """Return a conversation's items. One that is to change must have no response that still runs."""
        row = await self._find(conversation_id, caller)
        response = await self._response(row.response_id, caller, changes) if row.response_id else None
        if response and response.last and not response.last.is_error:
            history = await self._histories.after(response, caller, truncates=truncates)
        elif row.last_turn:
            history = await self._histories.through(row.last_turn, caller, truncates=truncates)
        else:
            history = History()
        history.users |= set(row.users.split())
        history.conversation = ConversationVersion(row.id, row.version) if changes else None
        return history

    async def _response(self, response_id: str, caller: Caller, must_end: bool) -> StoredStream | None:
        for _ in range(LOCK_POLLS):
            stored = await self._stored_streams.find(response_id, caller)
            if not stored or stored.last or not must_end:
                return stored
            await asyncio.sleep(POLL_INTERVAL_S)
        with contextlib.suppress(ApiError):
            if stored and (stored := await self._stored_streams.confirm(stored)).last:
                return stored
        raise rows.conversation_locked()

    async def _new_turn(self, request: ApiRequest, history: History, sent: list[InputItem] | None) -> NewTurn:
        caller, weight, earlier_bytes = request.caller, request.body.weight, history.weight // INFLATION
        await self._histories.add_input(history, sent, weight, caller, "items")
        turn = await offload(history.weight, history.as_turn, 0, sees_images=True)
        if earlier_bytes + len(turn.input) > self._histories.max_bytes:
            raise self._histories.too_large("items")
        self._keyring.allowance(caller.key_name).pay_for_request(0, len(turn.input), turn.image_bytes)
        return turn

    async def _find(self, conversation_id: str, caller: Caller) -> ConversationRow:
        is_valid = is_id(conversation_id, CONVERSATION_PREFIX)
        row = await self._database.read(rows.read_conversation, conversation_id) if is_valid else None
        is_own = row is not None and row.owner == owner_digest(caller.key_name)
        if row and is_own and now_ms() <= row.changed_ms + self._store.retention_ms:
            return row
        message = (
            f"No conversation has the id {quoted(conversation_id)}. It may have expired or been deleted."
        )
        raise ApiError(404, message, param="conversation", code="conversation_not_found")


def _position(items: list[Item], item_id: str) -> int:
    for position, item in enumerate(items):
        if item["id"] == item_id:
            return position
    message = f"The conversation has no item with the id {quoted(item_id)}."
    raise ApiError(404, message, param="item_id", code="item_not_found")


def _shown(row: ConversationRow) -> dict[str, Any]:
    created_at = id_time_ms(row.id) // 1000
    return {"id": row.id, "object": "conversation", "created_at": created_at, "metadata": loads(row.metadata)}
