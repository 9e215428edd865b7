"""Creates the first tables. `tables.py` describes them."""

from typing import Any

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, Integer, LargeBinary, Text, text

revision, down_revision = "0001", None


def _key(name: str, kind: Any = Text) -> Column[Any]:
    return Column(name, kind, primary_key=True, autoincrement=False)


def _required(kind: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False) for name in names]


def _optional(kind: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, kind) for name in names]


def _padding() -> list[Column[Any]]:
    """Return a column that must come before any with users' text, in SQLite.

    SQLite leaves stale copies of rows in the pages that it rebalances, even with `secure_delete`. A page of
    padding pushes the later columns into overflow pages, which are never moved and are zeroed when freed.
    """
    if op.get_bind().dialect.name != "sqlite":
        return []
    return [Column("padding", LargeBinary, server_default=text("(zeroblob(1024))"))]


def upgrade() -> None:
    op.create_table(
        "installation",
        _key("database_id"),
        *_required(Text, "cluster", "files_id"),
        *_required(Boolean, "has_files"),
        *_optional(Text, "imported_from", "files_url"),
    )
    _create_stream_tables()
    _create_file_tables()
    _create_queue_tables()


def _create_stream_tables() -> None:
    op.create_table(
        "streams",
        _key("id"),
        *_required(BigInteger, "created_ms"),
        *_optional(BigInteger, "ended_ms"),
        *_required(Boolean, "has_begun", "is_temporary"),
        *_required(Text, "owner"),
        *_optional(Text, "users", "batch_id"),
        *_padding(),
        *_required(LargeBinary, "start"),
        *_optional(LargeBinary, "result"),
    )
    op.create_index("ix_streams_created_ms", "streams", ["created_ms"])
    op.create_index("ix_streams_batch_id", "streams", ["batch_id"], sqlite_where=text("batch_id IS NOT NULL"))
    op.create_index(
        "ix_streams_temporary",
        "streams",
        ["ended_ms"],
        sqlite_where=text("is_temporary = 1"),
        postgresql_where=text("is_temporary"),
    )
    op.create_table(
        "turns",
        _key("id"),
        *_optional(Text, "previous_id", "first_turn"),
        *_optional(Integer, "first_item"),
        *_required(Boolean, "has_lasting_items"),
        *_padding(),
        *_optional(LargeBinary, "input", "output"),
    )
    op.create_index("ix_turns_previous_id", "turns", ["previous_id"])
    op.create_table(
        "deleted_streams",
        _key("id"),
        *_required(BigInteger, "deleted_ms"),
        *_optional(Text, "owner", "users"),
    )
    op.create_index("ix_deleted_streams_deleted_ms", "deleted_streams", ["deleted_ms"])


def _create_file_tables() -> None:
    op.create_table(
        "files",
        _key("id"),
        *_required(Text, "owner", "purpose", "path"),
        *_required(BigInteger, "expires_at"),
        *_padding(),
        *_required(LargeBinary, "file"),
    )
    op.create_table(
        "batches",
        _key("id"),
        *_required(Text, "owner", "api"),
        *_required(BigInteger, "expires_at"),
        *_optional(BigInteger, "cancelled_at"),
        *_required(Boolean, "has_ended"),
        *_optional(Text, "input_path", "results_path"),
        *_padding(),
        *_required(LargeBinary, "batch", "state"),
    )
    for table in ("files", "batches"):
        op.create_index(f"ix_{table}_owner", table, ["owner", "id"])
        op.create_index(f"ix_{table}_expires_at", table, ["expires_at"])
    op.create_table(
        "batch_lines",
        _key("batch_id"),
        _key("number", Integer),
        *_required(Boolean, "is_error"),
        *_optional(Text, "custom_id", "users"),
        *_padding(),
        *_optional(LargeBinary, "result"),
    )
    op.create_table(
        "garbage",
        _key("path"),
        *_required(BigInteger, "remove_at", "forget_at"),
        *_required(Boolean, "is_pending"),
    )
    op.create_index("ix_garbage_remove_at", "garbage", ["remove_at"])


def _create_queue_tables() -> None:
    leases = op.create_table("leases", _key("lane", Integer), *_required(BigInteger, "epoch", "version"))
    op.bulk_insert(leases, [{"lane": lane, "epoch": 0, "version": 0} for lane in range(16)])
    op.create_table(
        "work",
        _key("id"),
        *_required(Integer, "lane"),
        *_required(BigInteger, "version"),
        *_required(Boolean, "is_cancelled"),
        *_required(LargeBinary, "entry"),
    )
    op.create_index("ix_work_lane", "work", ["lane", "version"])
    op.create_table(
        "claims",
        _key("request"),
        _key("stream_id"),
        *_required(Integer, "lane"),
        *_required(Double, "opens_by_ms"),
    )
    op.create_table("progress", _key("source"), *_required(LargeBinary, "progress"))
    op.create_table("served_models", _key("name"))
