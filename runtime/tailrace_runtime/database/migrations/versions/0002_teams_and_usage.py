"""Creates the tables of teams, budgets and usage. `tables.py` describes them."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Double, Integer, LargeBinary, Text

from tailrace_runtime.database.migrations.columns import key, optional, padding, required

revision, down_revision = "0002", "0001"
_TOKENS = ("prompt_tokens", "cached_tokens", "completion_tokens")


def upgrade() -> None:
    _create_team_tables()
    _create_usage_tables()


def _create_team_tables() -> None:
    op.create_table(
        "teams",
        key("name"),
        *required(BigInteger, "created_at"),
        *optional(BigInteger, "archived_at"),
        *required(LargeBinary, "settings"),
    )
    op.create_table(
        "service_accounts", key("id"), *required(Text, "team", "name"), *required(BigInteger, "created_at")
    )
    op.create_table(
        "api_keys",
        key("id"),
        *required(Text, "team", "account_id", "name", "hash", "ending"),
        *required(BigInteger, "created_at"),
        *optional(BigInteger, "expires_at"),
    )
    op.create_table("prices", key("model"), *required(LargeBinary, "price"))
    version = op.create_table("teams_version", key("id", Integer), *required(Text, "token"))
    op.bulk_insert(version, [{"id": 0, "token": ""}])
    op.create_table("budgets", key("team"), *optional(BigInteger, "tokens"), *optional(Double, "cost"))
    op.create_table("audit", key("id"), *required(Text, "action"), *required(LargeBinary, "details"))


def _create_usage_tables() -> None:
    op.create_table(
        "spending", key("team"), key("month"), *required(BigInteger, "tokens"), *required(Double, "cost")
    )
    op.create_table(
        "usage",
        key("id"),
        *required(Text, "team", "status", "model", "api", "key_id"),
        *required(BigInteger, "started_ms", *_TOKENS, "held_tokens"),
        *required(Boolean, "is_counted", "is_batch"),
        *required(Integer, "requests"),
        *required(Double, "held_cost"),
        *optional(Text, "user_digest", "batch_id", "x_request_id", "code", "message"),
        *optional(Double, "cost", "ttft_ms", "duration_ms"),
        *optional(BigInteger, "expires_ms"),
    )
    op.create_index("ix_usage_started", "usage", ["started_ms"])
    for name, column in (("team", "team"), ("status", "status"), ("user", "user_digest")):
        op.create_index(f"ix_usage_{name}", "usage", [column, "started_ms"])
    op.create_table(
        "usage_hours",
        key("started_ms", BigInteger),
        *map(key, ("team", "model", "api", "key_id")),
        key("is_batch", Boolean),
        *required(BigInteger, "requests", "failed", "unpriced", *_TOKENS),
        *required(Double, "cost"),
    )
    op.create_table("user_names", key("digest"), *padding(), *required(Text, "name"))
