"""The rows of conversations. A conversation names its last turn, and each turn names the one before it."""

from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, delete, select, update

from tailrace_gateway.errors import ApiError
from tailrace_gateway.storage.turns import continue_turn, empty_turns, insert_turns, prune_turns, read_chain
from tailrace_gateway.types import NewTurn
from tailrace_runtime.clock import now_ms
from tailrace_runtime.database.digests import as_column
from tailrace_runtime.database.statements import PAGE_ROWS, pages
from tailrace_runtime.database.tables import conversations

CONVERSATION_PREFIX = "conv_"
# A turn that was added as plain items, and not by a response, has an id with this prefix.
ITEMS_PREFIX = "items_"


class ConversationRow(NamedTuple):
    """`tables.py` describes these fields."""

    id: str
    owner: str
    users: str
    version: int
    changed_ms: int
    last_turn: str | None
    response_id: str | None
    metadata: bytes


def conversation_locked() -> ApiError:
    message = "Another request is changing this conversation. Try again when it has ended."
    return ApiError(409, message, param="conversation", code="conversation_locked", retry_after=1)


def insert_conversation(connection: Connection, row: ConversationRow, turn: NewTurn | None) -> None:
    connection.execute(conversations.insert(), row._asdict())
    if turn and row.last_turn:
        insert_turns(connection, {row.last_turn: turn})


def read_conversation(connection: Connection, conversation_id: str) -> ConversationRow | None:
    row = connection.execute(select(conversations).where(conversations.c.id == conversation_id)).first()
    return ConversationRow(*row) if row else None


def set_metadata(connection: Connection, conversation_id: str, metadata: bytes, users: set[str]) -> None:
    _update(connection, conversations.c.id == conversation_id, users, metadata=metadata)


def link_turn(connection: Connection, turn: NewTurn, turn_id: str | None, users: Collection[str]) -> None:
    """Attach a new turn to the one before it, and to its conversation. Raise `ApiError` if that is too late.

    Without `turn_id`, nothing is added, and the previous turn becomes the conversation's last.
    """
    previous_id, previous_output = turn.previous_id, turn.previous_output
    if (
        previous_id
        and previous_output is not None
        and not continue_turn(connection, previous_id, previous_output)
    ):
        if turn.conversation:
            raise conversation_locked()
        message = "The previous response has just been deleted."
        raise ApiError(404, message, param="previous_response_id", code="previous_response_not_found")
    if not turn.conversation:
        return
    conversation_id, version = turn.conversation
    is_items = turn_id is not None and turn_id.startswith(ITEMS_PREFIX)
    end = {"last_turn": turn_id if is_items else previous_id, "response_id": None if is_items else turn_id}
    is_unchanged = (conversations.c.id == conversation_id) & (conversations.c.version == version)
    if not _update(connection, is_unchanged, users, version=version + 1, changed_ms=int(now_ms()), **end):
        raise conversation_locked()


def delete_conversations(connection: Connection, ids: Collection[str]) -> None:
    """Delete conversations and their plain items. Their responses keep their own."""
    removal = delete(conversations).where(conversations.c.id.in_(ids)).returning(conversations.c.last_turn)
    for last_turn in filter(None, list(connection.scalars(removal))):
        chain = read_chain(connection, last_turn)
        for page in pages(link.id for link in chain if link.id.startswith(ITEMS_PREFIX)):
            empty_turns(connection, page)
        prune_turns(connection, [last_turn])


def expire_conversations(connection: Connection, changed_before_ms: int) -> int:
    is_old = conversations.c.changed_ms < changed_before_ms
    some = select(conversations.c.id).where(is_old).limit(PAGE_ROWS)
    removal = delete(conversations).where(conversations.c.id.in_(some), is_old)
    last_turns = list(connection.scalars(removal.returning(conversations.c.last_turn)))
    prune_turns(connection, list(filter(None, last_turns)))
    return len(last_turns)


def _update(
    connection: Connection, which: ColumnElement[bool], users: Collection[str], **values: object
) -> bool:
    """Change a conversation, and add to its users. Return False if there is no such row."""
    known = connection.scalar(select(conversations.c.users).where(which).with_for_update())
    if known is not None:
        values["users"] = as_column({*known.split(), *users})
        connection.execute(update(conversations).where(which).values(values))
    return known is not None
