"""The rows of stored streams. A gateway inserts them, and the pipeline adds their results."""

import asyncio
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from sqlalchemy import ColumnElement, Connection, Row, Select, bindparam, delete, exists, func, select

from tailrace_gateway.errors import ApiError
from tailrace_gateway.offload import offload
from tailrace_gateway.storage.queries import ids_among, rows_among
from tailrace_gateway.storage.stored_stream import INFLATION, StoredStream, decode_stream
from tailrace_gateway.storage.turns import continue_turn, empty_turns, insert_turns, prune_turns
from tailrace_gateway.storage.work import add_work
from tailrace_gateway.types import NewTurn
from tailrace_runtime.clock import now_ms
from tailrace_runtime.database.database import Database
from tailrace_runtime.database.digests import as_column, owner_digest
from tailrace_runtime.database.statements import GroupCommit, insert_new, pages
from tailrace_runtime.database.tables import deleted_streams, streams
from tailrace_runtime.database.usage_rows import EXPIRY_MARGIN_MS, UsageRow, usage_row, write_rows
from tailrace_runtime.encoding.records import decode, validate
from tailrace_schemas.records.ids import stream_address
from tailrace_schemas.records.queue import QueueEntry
from tailrace_schemas.records.results import Start

# A background response with `store: false` can be read for this long after its end.
TEMPORARY_MS = 600_000
_IS_WANTED = streams.c.id == bindparam("id")
_SIZE = func.length(streams.c.start) + func.coalesce(func.length(streams.c.result), 0)
_READ_STATE = select(
    *(streams.c[name] for name in ("owner", "created_ms", "ended_ms", "has_begun", "is_temporary")),
    _SIZE.label("size"),
).where(_IS_WANTED, ~exists().where(deleted_streams.c.id == streams.c.id))
# These are the arguments of `decode_stream`.
CONTENT = select(streams.c.start, streams.c.result, streams.c.users, streams.c.has_begun)
_READ_CONTENT = CONTENT.where(_IS_WANTED)


class NewStream(NamedTuple):
    row: dict[str, Any]
    turn: NewTurn | None = None
    # A background response joins the queue in the same transaction.
    entry: QueueEntry | None = None

    @property
    def size(self) -> int:
        return len(self.row["start"]) + (len(self.turn.input) if self.turn else 0)


def stream_row(start: Start, encoded: bytes, users: Collection[str] | None, **columns: Any) -> dict[str, Any]:
    address = stream_address(start.head.id)
    assert address is not None
    return {
        "id": start.head.id,
        "created_ms": address.created_ms,
        "owner": owner_digest(start.key_name),
        "users": None if users is None else as_column(users),
        "start": encoded,
        **{"has_begun": False, "is_temporary": False, "batch_id": None, **columns},
    }


def insert_streams(connection: Connection, new: list[NewStream]) -> set[str]:
    """Insert streams. Return the ids of those that were left out, since their previous turn has gone."""
    orphans = {
        row["id"]
        for row, turn, _ in new
        if turn and turn.previous_id and not continue_turn(connection, turn.previous_id, turn.previous_output)
    }
    new = [one for one in new if one.row["id"] not in orphans]
    insert_new(connection, streams, [row for row, _, _ in new])
    insert_turns(connection, {row["id"]: turn for row, turn, _ in new if turn})
    add_work(connection, [entry for _, _, entry in new if entry])
    write_rows(connection, [_waiting_row(row, entry) for row, _, entry in new if entry])
    return orphans


def _waiting_row(row: dict[str, Any], entry: QueueEntry) -> UsageRow:
    """Return the row under which an operator finds a queued response before it has a stream."""
    return usage_row(
        **entry.model_dump(include={"id", "model", "key_id", "user", "x_request_id"}),
        team=entry.key_name,
        status="waiting",
        api="responses",
        is_batch=True,
        started_ms=row["created_ms"],
        expires_ms=int(entry.expires + EXPIRY_MARGIN_MS),
    )


def delete_streams(connection: Connection, ids: Collection[str]) -> None:
    """Delete streams, and note that even for those that are not stored, since the log may have their text."""
    for page in pages(ids):
        removal = delete(streams).where(streams.c.id.in_(page))
        removed = connection.execute(removal.returning(streams.c.id, streams.c.owner, streams.c.users))
        owners = {row.id: row._asdict() for row in removed}
        unknown, t = {"owner": None, "users": None}, int(now_ms())
        rows = [{"id": one, "deleted_ms": t, **owners.get(one, unknown)} for one in page]
        insert_new(connection, deleted_streams, rows)
        empty_turns(connection, page)
        prune_turns(connection, page)


def expire_streams(connection: Connection, which: ColumnElement[bool], most: int) -> int:
    """Remove streams, but keep the items that later turns need. Return how many were removed."""
    some = select(streams.c.id).where(which).limit(most)
    ids = list(connection.scalars(delete(streams).where(streams.c.id.in_(some)).returning(streams.c.id)))
    prune_turns(connection, ids)
    return len(ids)


def deleted_among(connection: Connection, ids: Iterable[str]) -> set[str]:
    return ids_among(connection, deleted_streams, ids)


def owner_of_deleted(connection: Connection, stream_id: str) -> str | None:
    query: Select[str | None] = select(deleted_streams.c.owner).where(deleted_streams.c.id == stream_id)
    return connection.scalar(query)


def starts_of(
    connection: Connection, ids: Iterable[str], *conditions: ColumnElement[bool]
) -> dict[str, Start]:
    query = select(streams.c.id, streams.c.start).where(*conditions)
    rows = rows_among(connection, query, streams.c.id, ids)
    return {row.id: validate(Start, decode(row.start)) for row in rows}


def _first_row(connection: Connection, query: Any, stream_id: str) -> Row[Any] | None:
    return connection.execute(query, {"id": stream_id}).first()


@dataclass
class _Lookups:
    """The concurrent lookups of one stream. They decode it one at a time, so the first does so for all."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    found: StoredStream | None = None


class StreamStore:
    def __init__(self, database: Database, retention_ms: float) -> None:
        self.database, self._retention_ms = database, retention_ms
        self._inserts = GroupCommit[NewStream, set[str]](lambda new: database.write(insert_streams, new))
        self._lookups: WeakValueDictionary[str, _Lookups] = WeakValueDictionary()
        self._in_use: WeakValueDictionary[str, StoredStream] = WeakValueDictionary()

    async def add(self, new: NewStream) -> None:
        if new.row["id"] in await self._inserts.add(new):
            message = "The previous response has just been deleted."
            raise ApiError(404, message, param="previous_response_id", code="previous_response_not_found")

    async def get(
        self, stream_id: str, key_name: str | None, hold_memory: Callable[[int], None]
    ) -> StoredStream | None:
        """Return a key's stream, or None if it is unknown, expired, deleted or another key's."""
        if not stream_address(stream_id):
            return None
        state = await self.database.read(_first_row, _READ_STATE, stream_id)
        if state is None or state.owner != owner_digest(key_name) or self._has_expired(state):
            return None
        lookups = self._lookups.setdefault(stream_id, _Lookups())
        async with lookups.lock:
            stored = self._in_use.get(stream_id)
            if stored is None or (state.ended_ms and not stored.last):
                hold_memory(state.size)
                if not (content := await self.database.read(_first_row, _READ_CONTENT, stream_id)):
                    return None
                stored = await offload(state.size * INFLATION, partial(decode_stream, *content))
            elif state.has_begun and not stored.has_begun:
                stored = replace(stored, has_begun=True)
            self._in_use[stream_id] = lookups.found = stored
            return stored

    def _has_expired(self, state: Row[Any]) -> bool:
        """A stream is hidden from the moment when it expires, although a sweep removes it only later."""
        if state.ended_ms is None:
            return False
        is_over = state.is_temporary and now_ms() > state.ended_ms + TEMPORARY_MS
        return bool(is_over or now_ms() > state.created_ms + self._retention_ms)
