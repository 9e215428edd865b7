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
from tailrace_gateway.storage.conversations import link_turn
from tailrace_gateway.storage.idempotency import claim_key, forget_requests
from tailrace_gateway.storage.runs import NewRun, insert_runs, remove_runs
from tailrace_gateway.storage.stored_stream import INFLATION, StoredStream, decode_stream
from tailrace_gateway.storage.turns import empty_turns, insert_turns, prune_turns
from tailrace_gateway.storage.work import add_work
from tailrace_gateway.types import IdempotencyKey, NewTurn
from tailrace_runtime.clock import now_ms
from tailrace_runtime.database.database import Database
from tailrace_runtime.database.digests import as_column, owner_digest
from tailrace_runtime.database.queries import ids_among, rows_among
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
    run: NewRun | None = None
    key: IdempotencyKey | None = None

    @property
    def size(self) -> int:
        request = self.run.request if self.run else None
        return len(self.row["start"]) + len(self.turn.input if self.turn else b"") + len(request or b"")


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


def insert_streams(connection: Connection, new: list[NewStream]) -> dict[str, ApiError]:
    """Insert streams. Return the errors of those that were left out, by id."""
    errors = {}
    # Writers that lock rows in the same order cannot deadlock.
    for one in sorted(filter(_shared_rows, new), key=_shared_rows):
        try:
            with connection.begin_nested():
                _attach(connection, one)
        except ApiError as error:
            errors[one.row["id"]] = error
    new = [one for one in new if one.row["id"] not in errors]
    insert_new(connection, streams, [one.row for one in new])
    insert_turns(connection, {one.row["id"]: one.turn for one in new if one.turn})
    insert_runs(connection, {one.row["id"]: one.run for one in new if one.run})
    add_work(connection, [one.entry for one in new if one.entry])
    write_rows(connection, [_waiting_row(one.row, one.entry) for one in new if one.entry])
    return errors


def _shared_rows(new: NewStream) -> list[str]:
    """Return the ids of the rows that other requests may want too."""
    ids = [new.key.id] if new.key else []
    if turn := new.turn:
        ids += filter(None, [turn.conversation.id if turn.conversation else None, turn.previous_id])
    return ids


def _attach(connection: Connection, new: NewStream) -> None:
    row = new.row
    if new.key:
        # The key decides when a temporary stream goes.
        claim_key(connection, new.key, row["id"], owns_answer=row["is_temporary"])
        row["is_temporary"] = False
    if new.turn:
        link_turn(connection, new.turn, row["id"], row["users"].split())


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


def delete_streams(connection: Connection, ids: Collection[str]) -> list[str]:
    """Delete streams, and note that even for those that are not stored, since the log may have their text.

    Return the ids of the runs' turns that were deleted with them, and may still be running.
    """
    turn_ids = [turn_id for page in pages(ids) for turn_id in remove_runs(connection, page)]
    for page in pages({*ids, *turn_ids}):
        removal = delete(streams).where(streams.c.id.in_(page))
        removed = connection.execute(removal.returning(streams.c.id, streams.c.owner, streams.c.users))
        owners = {row.id: row._asdict() for row in removed}
        unknown, t = {"owner": None, "users": None}, int(now_ms())
        rows = [{"id": one, "deleted_ms": t, **owners.get(one, unknown)} for one in page]
        insert_new(connection, deleted_streams, rows)
        empty_turns(connection, page)
        prune_turns(connection, page)
        forget_requests(connection, page)
    return turn_ids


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
        self.database, self.retention_ms = database, retention_ms
        self._inserts = GroupCommit[NewStream, dict[str, ApiError]](
            lambda new: database.write(insert_streams, new)
        )
        self._lookups: WeakValueDictionary[str, _Lookups] = WeakValueDictionary()
        self._in_use: WeakValueDictionary[str, StoredStream] = WeakValueDictionary()

    async def add(self, new: NewStream) -> None:
        if error := (await self._inserts.add(new)).get(new.row["id"]):
            raise error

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
        return bool(is_over or now_ms() > state.created_ms + self.retention_ms)
