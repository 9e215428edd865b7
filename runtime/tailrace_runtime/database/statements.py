"""Helpers for writing many rows at once."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import islice
from typing import Any, Generic, TypeVar

from sqlalchemy import ColumnElement, Connection, Insert, Table
from sqlalchemy.dialects import postgresql, sqlite

from tailrace_runtime.concurrency import SharedCall

T = TypeVar("T")
R = TypeVar("R")
# One transaction changes at most this many rows of a long list, so that other writers get their turn.
PAGE_ROWS = 500


def insert_new(connection: Connection, table: Table, rows: Sequence[Mapping[str, Any]]) -> None:
    """Insert the rows whose keys are not there yet. So repeating a write does no harm."""
    if rows:
        connection.execute(_insert_new(connection.dialect.name, table), rows)


@cache
def _insert_new(dialect: str, table: Table) -> Insert:
    return _insert(dialect, table).on_conflict_do_nothing()


def upsert(
    connection: Connection,
    table: Table,
    columns: Iterable[str],
    *,
    adds: bool = False,
    where: ColumnElement[bool] | None = None,
) -> Insert:
    """Return an insert that replaces these columns of a row that exists, or adds to them.

    Sort the rows by their keys, or two writers could deadlock on PostgreSQL.
    """
    statement = _insert(connection.dialect.name, table)
    new = statement.excluded
    changes = {name: table.c[name] + new[name] if adds else new[name] for name in columns}
    return statement.on_conflict_do_update(index_elements=table.primary_key, set_=changes, where=where)


def _insert(dialect: str, table: Table) -> sqlite.Insert | postgresql.Insert:
    return sqlite.insert(table) if dialect == "sqlite" else postgresql.insert(table)


def pages(items: Iterable[T]) -> Iterator[list[T]]:
    remaining = iter(items)
    while page := list(islice(remaining, PAGE_ROWS)):
        yield page


class GroupCommit(Generic[T, R]):
    """Writes the items that arrive during one transaction together, in the next."""

    def __init__(self, write: Callable[[list[T]], Any]) -> None:
        self._waiting: list[T] = []
        self._write = write
        self._commit: SharedCall[R] = SharedCall(self._write_waiting)

    async def add(self, item: T) -> R:
        """Return what `write` returned for the group that had this item."""
        self._waiting.append(item)
        return await self._commit()

    def cancel(self) -> None:
        self._commit.cancel()

    async def _write_waiting(self) -> R:
        items, self._waiting = self._waiting, []
        result: R = await self._write(items)
        return result
