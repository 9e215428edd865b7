"""Writes the rows of `usage`, which workers and gateways both do."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from sqlalchemy import Connection

from tailrace_runtime.database.digests import user_digests
from tailrace_runtime.database.queries import ids_among
from tailrace_runtime.database.statements import insert_new, upsert
from tailrace_runtime.database.tables import deleted_streams, usage, user_names

UsageRow: TypeAlias = dict[str, Any]
TOKEN_COLUMNS = ("prompt_tokens", "cached_tokens", "completion_tokens")
OPEN_STATUSES = ("waiting", "running")
# Bound parameters in an IN list cannot be used for many rows at once.
IS_OPEN = (usage.c.status == "waiting") | (usage.c.status == "running")
# The metrics record of a stream may come this long after its deadline, before its row counts as lost.
EXPIRY_MARGIN_MS = 600_000
_DEFAULTS: UsageRow = {
    column.name: None if column.nullable else column.type.python_type() for column in usage.columns
} | {"requests": 1}


def as_text(text: str) -> str:
    """Replace the characters that PostgreSQL's text cannot hold."""
    return text.encode(errors="replace").decode().replace("\0", "\ufffd")


def usage_row(**columns: Any) -> UsageRow:
    """Return a whole row. A column that is None gets its default. `user` is for the table `user_names`."""
    user = columns.pop("user", None)
    given = {
        name: as_text(value) if isinstance(value, str) else value
        for name, value in columns.items()
        if value is not None
    }
    return _DEFAULTS | given | {"user_digest": min(user_digests([user]), default=None), "user": user}


def write_rows(connection: Connection, rows: Iterable[UsageRow], columns: Sequence[str] = ()) -> None:
    """Insert the rows that are new. Of those that exist and are still open, replace these columns."""
    if not (ordered := with_names_stored(connection, rows)):
        return
    if columns:
        connection.execute(upsert(connection, usage, columns, where=IS_OPEN), ordered)
    else:
        insert_new(connection, usage, ordered)


def with_names_stored(connection: Connection, rows: Iterable[UsageRow]) -> list[UsageRow]:
    """Store the users' names, and return the rows in the order in which all writers lock them.

    A row that arrives after its stream was erased loses its user.
    """
    ordered = sorted(({**row} for row in rows), key=lambda row: row["id"])
    erased = ids_among(connection, deleted_streams, (row["id"] for row in ordered if row["user"]))
    names = {}
    for row in ordered:
        if (user := row.pop("user")) and row["id"] in erased:
            row["user_digest"] = None
        elif user:
            names[row["user_digest"]] = as_text(user)
    insert_new(connection, user_names, [{"digest": one, "name": names[one]} for one in sorted(names)])
    return ordered
