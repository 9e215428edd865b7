"""Creates the first tables. `tables.py` describes them."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Double, Integer, LargeBinary, Text, text

from tailrace_runtime.database.migrations.columns import key, optional, padding, required

revision, down_revision = "0001", None


def upgrade() -> None:
    op.create_table(
        "installation",
        key("database_id"),
        *required(Text, "cluster", "files_id"),
        *required(Boolean, "has_files"),
        *optional(Text, "imported_from", "files_url"),
    )
    _create_stream_tables()
    _create_file_tables()
    _create_queue_tables()


def _create_stream_tables() -> None:
    op.create_table(
        "streams",
        key("id"),
        *required(BigInteger, "created_ms"),
        *optional(BigInteger, "ended_ms"),
        *required(Boolean, "has_begun", "is_temporary"),
        *required(Text, "owner"),
        *optional(Text, "users", "batch_id"),
        *padding(),
        *required(LargeBinary, "start"),
        *optional(LargeBinary, "result"),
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
        key("id"),
        *optional(Text, "previous_id", "first_turn"),
        *optional(Integer, "first_item"),
        *required(Boolean, "has_lasting_items"),
        *padding(),
        *optional(LargeBinary, "input", "output"),
    )
    op.create_index("ix_turns_previous_id", "turns", ["previous_id"])
    op.create_table(
        "deleted_streams",
        key("id"),
        *required(BigInteger, "deleted_ms"),
        *optional(Text, "owner", "users"),
    )
    op.create_index("ix_deleted_streams_deleted_ms", "deleted_streams", ["deleted_ms"])


def _create_file_tables() -> None:
    op.create_table(
        "files",
        key("id"),
        *required(Text, "owner", "purpose", "path"),
        *required(BigInteger, "expires_at"),
        *padding(),
        *required(LargeBinary, "file"),
    )
    op.create_table(
        "batches",
        key("id"),
        *required(Text, "owner", "api"),
        *required(BigInteger, "expires_at"),
        *optional(BigInteger, "cancelled_at"),
        *required(Boolean, "has_ended"),
        *optional(Text, "input_path", "results_path"),
        *padding(),
        *required(LargeBinary, "batch", "state"),
    )
    for table in ("files", "batches"):
        op.create_index(f"ix_{table}_owner", table, ["owner", "id"])
        op.create_index(f"ix_{table}_expires_at", table, ["expires_at"])
    op.create_table(
        "batch_lines",
        key("batch_id"),
        key("number", Integer),
        *required(Boolean, "is_error"),
        *optional(Text, "custom_id", "users"),
        *padding(),
        *optional(LargeBinary, "result"),
    )
    op.create_table(
        "garbage",
        key("path"),
        *required(BigInteger, "remove_at", "forget_at"),
        *required(Boolean, "is_pending"),
    )
    op.create_index("ix_garbage_remove_at", "garbage", ["remove_at"])


def _create_queue_tables() -> None:
    leases = op.create_table("leases", key("lane", Integer), *required(BigInteger, "epoch", "version"))
    op.bulk_insert(leases, [{"lane": lane, "epoch": 0, "version": 0} for lane in range(16)])
    op.create_table(
        "work",
        key("id"),
        *required(Integer, "lane"),
        *required(BigInteger, "version"),
        *required(Boolean, "is_cancelled"),
        *required(LargeBinary, "entry"),
    )
    op.create_index("ix_work_lane", "work", ["lane", "version"])
    op.create_table(
        "claims",
        key("request"),
        key("stream_id"),
        *required(Integer, "lane"),
        *required(Double, "opens_by_ms"),
    )
    op.create_table("progress", key("source"), *required(LargeBinary, "progress"))
    op.create_table("served_models", key("name"))
