"""Creates the tables of conversations, runs and idempotency keys. `tables.py` describes them."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Integer, LargeBinary, Text

from tailrace_runtime.database.migrations.columns import key, optional, padding, required

revision, down_revision = "0003", "0002"
_INDEXES = {
    "conversations": ("changed_ms", "last_turn"),
    "runs": ("holder",),
    "idempotency_keys": ("created_ms", "answer_id"),
}


def upgrade() -> None:
    op.create_table(
        "conversations",
        key("id"),
        *required(Text, "owner", "users"),
        *required(BigInteger, "version", "changed_ms"),
        *optional(Text, "last_turn", "response_id"),
        *padding(),
        *required(LargeBinary, "metadata"),
    )
    op.create_table(
        "runs",
        key("id"),
        *optional(Text, "holder"),
        *required(BigInteger, "epoch", "deadline_ms"),
        *required(Boolean, "is_queued"),
        *optional(LargeBinary, "failure"),
        *padding(),
        *optional(LargeBinary, "request"),
    )
    op.create_table(
        "steps",
        key("run_id"),
        key("number", Integer),
        *optional(Text, "stream_id"),
        *required(Boolean, "is_shown"),
        *padding(),
        *optional(LargeBinary, "events"),
    )
    op.create_table(
        "idempotency_keys",
        key("id"),
        *optional(Text, "request"),
        *required(BigInteger, "created_ms"),
        *required(Text, "answer_id"),
        *required(Boolean, "owns_answer"),
    )
    op.create_table("compaction_key", key("id", Integer), *required(Text, "secret"))
    for table, columns in _INDEXES.items():
        for column in columns:
            op.create_index(f"ix_{table}_{column}", table, [column])
