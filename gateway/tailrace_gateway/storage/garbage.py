"""Keeps the database and the file store in step, although they share no transaction.

An object is listed as garbage before it is written, and the transaction that gives it a row takes it off that
list. The transaction that deletes its row puts it back. So whatever is interrupted, no object is forgotten.
"""

from collections.abc import Iterable

from sqlalchemy import ColumnElement, Connection, delete, select, update

from tailrace_runtime.clock import now_s
from tailrace_runtime.database.statements import PAGE_ROWS, insert_new
from tailrace_runtime.database.tables import garbage

LONGEST_WRITE_S = 86_400


class Discarded(Exception):
    """The object was given up while it was being written, and may have been removed."""


def add_pending(connection: Connection, path: str) -> None:
    at = now_s() + LONGEST_WRITE_S
    insert_new(connection, garbage, [{"path": path, "remove_at": at, "forget_at": at, "is_pending": True}])


def publish(connection: Connection, path: str) -> None:
    """Keep an object that has been written. Call this in the transaction that names it in a row."""
    is_valid = garbage.c.is_pending & (garbage.c.remove_at > now_s())
    if not connection.execute(delete(garbage).where(garbage.c.path == path, is_valid)).rowcount:
        raise Discarded


def discard_pending(connection: Connection, path_prefix: str) -> None:
    """Give up the objects that are being written under this path."""
    is_below: ColumnElement[bool] = garbage.c.path.startswith(path_prefix, autoescape=True)
    pending = update(garbage).where(is_below, garbage.c.forget_at > 0)
    connection.execute(pending.values(remove_at=0, is_pending=False))


def add_unused(connection: Connection, paths: Iterable[str | None], remove_at: int = 0) -> None:
    unused = {"remove_at": remove_at, "forget_at": 0, "is_pending": False}
    insert_new(connection, garbage, [{"path": path, **unused} for path in paths if path])


def due_paths(connection: Connection) -> list[str]:
    due = select(garbage.c.path).where(garbage.c.remove_at <= now_s())
    return list(connection.scalars(due.limit(PAGE_ROWS)))


def note_removed(connection: Connection, paths: list[str]) -> None:
    is_removed = garbage.c.path.in_(paths)
    connection.execute(delete(garbage).where(is_removed, garbage.c.forget_at <= now_s()))
    connection.execute(update(garbage).where(is_removed).values(remove_at=garbage.c.forget_at))
