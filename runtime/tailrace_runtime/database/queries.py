"""Ways to run a query that many readers of the database share."""

from collections.abc import Iterable
from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, Table, select

from tailrace_runtime.database.statements import pages


def all_rows(connection: Connection, query: Select[Any]) -> list[Any]:
    return list(connection.execute(query))


def all_values(connection: Connection, query: Select[Any]) -> list[Any]:
    return list(connection.scalars(query))


def rows_among(
    connection: Connection, query: Select[Any], column: ColumnElement[str], values: Iterable[str]
) -> list[Any]:
    """Return the query's rows that have one of the values, which may be too many for one statement."""
    return [row for page in pages(values) for row in connection.execute(query.where(column.in_(page)))]


def ids_among(connection: Connection, table: Table, ids: Iterable[str]) -> set[str]:
    return {row.id for row in rows_among(connection, select(table.c.id), table.c.id, ids)}
