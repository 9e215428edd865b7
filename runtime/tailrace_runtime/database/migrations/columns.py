"""Short ways for migrations to declare columns."""

from typing import Any

from alembic import op
from sqlalchemy import Column, LargeBinary, Text, text


def key(name: str, kind: Any = Text) -> Column[Any]:
    return Column(name, kind, primary_key=True, autoincrement=False)


def required(kind: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False) for name in names]


def optional(kind: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, kind) for name in names]


def padding() -> list[Column[Any]]:
    """Return a column that must come before any with users' text, in SQLite.

    SQLite leaves stale copies of rows in the pages that it rebalances, even with `secure_delete`. A page of
    padding pushes the later columns into overflow pages, which are never moved and are zeroed when freed.
    """
    if op.get_bind().dialect.name != "sqlite":
        return []
    return [Column("padding", LargeBinary, server_default=text("(zeroblob(1024))"))]
