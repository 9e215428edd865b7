"""The rows of idempotency keys. A key is claimed in the transaction that stores its stream or batch."""

from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, delete, select, update

from tailrace_gateway.errors import ApiError
from tailrace_gateway.types import IdempotencyKey
from tailrace_runtime.clock import now_ms
from tailrace_runtime.database.statements import PAGE_ROWS, insert_new
from tailrace_runtime.database.tables import idempotency_keys as keys
from tailrace_runtime.database.tables import streams
from tailrace_runtime.kafka.topics import HOUR_MS

LIFETIME_MS = 24 * HOUR_MS


class ClaimedKey(NamedTuple):
    # This is None once the answer has been deleted.
    request: str | None
    created_ms: int
    answer_id: str

    @property
    def has_expired(self) -> bool:
        return now_ms() > self.created_ms + LIFETIME_MS


def read_key(connection: Connection, key_id: str) -> ClaimedKey | None:
    query = select(keys.c.request, keys.c.created_ms, keys.c.answer_id).where(keys.c.id == key_id)
    return ClaimedKey(*row) if (row := connection.execute(query).first()) else None


def claim_key(connection: Connection, key: IdempotencyKey, answer_id: str, *, owns_answer: bool) -> None:
    if key.replaces:
        _release(connection, (keys.c.id == key.id) & (keys.c.answer_id == key.replaces))
    row = {"id": key.id, "request": key.request(), "answer_id": answer_id, "owns_answer": owns_answer}
    insert_new(connection, keys, [row | {"created_ms": int(now_ms())}])
    if connection.scalar(select(keys.c.answer_id).where(keys.c.id == key.id)) != answer_id:
        message = "Another request with this `Idempotency-Key` has just started."
        raise ApiError(409, message, code="idempotency_key_in_use", retry_after=1)


def forget_requests(connection: Connection, answer_ids: Collection[str]) -> None:
    """Drop the digests of deleted answers' requests, with which someone could confirm a guessed prompt."""
    connection.execute(update(keys).where(keys.c.answer_id.in_(answer_ids)).values(request=None))


def expire_keys(connection: Connection) -> int:
    old = select(keys.c.id).where(keys.c.created_ms < int(now_ms() - LIFETIME_MS)).limit(PAGE_ROWS)
    return _release(connection, keys.c.id.in_(old))


def _release(connection: Connection, which: ColumnElement[bool]) -> int:
    """Remove keys. The streams that were stored only for them become temporary, and so are removed too."""
    rows = connection.execute(delete(keys).where(which).returning(keys.c.answer_id, keys.c.owns_answer)).all()
    owned = [row.answer_id for row in rows if row.owns_answer]
    connection.execute(update(streams).where(streams.c.id.in_(owned)).values(is_temporary=True))
    return len(rows)
