"""Counts metrics records in the database. Each request counts once, however often its record comes."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from sqlalchemy import Connection, Table

from tailrace_runtime.database.budgets import month_of
from tailrace_runtime.database.statements import upsert
from tailrace_runtime.database.tables import spending, usage, usage_hours
from tailrace_runtime.database.usage_rows import TOKEN_COLUMNS, UsageRow, usage_row, with_names_stored
from tailrace_runtime.encoding.records import BadRecord, decode, validate
from tailrace_runtime.kafka.chunks import RawRecord
from tailrace_runtime.kafka.topics import HOUR_MS
from tailrace_schemas.records.metrics import RequestMetrics

_COPIED = (
    "status",
    "model",
    "api",
    "key_id",
    "user",
    "batch_id",
    "x_request_id",
    "cost",
    "ttft_ms",
    "duration_ms",
)
# An open row keeps its user, who may have been erased from it meanwhile.
_REPLACED = [column.name for column in usage.columns if column.name not in ("id", "user_digest")]
_LARGEST_NUMBER = 1 << 44


class Ended(NamedTuple):
    row: UsageRow
    # The month whose budget pays for it, or None if no engine accepted it.
    month: str | None


def read_record(record: RawRecord) -> Ended | None:
    """Return None for a replay or a mirror, as nobody pays. Raise `BadRecord` for what is no record."""
    metrics = validate(RequestMetrics, decode(record.value))
    counts = {name: getattr(metrics, name) for name in TOKEN_COLUMNS}
    if not all(0 <= number < _LARGEST_NUMBER for number in (metrics.started_at_ms, *counts.values())):
        raise BadRecord("a number is out of range")
    if metrics.replayed or metrics.mirror_of:
        return None
    row = usage_row(
        id=metrics.request_id,
        team=metrics.key_name,
        started_ms=int(metrics.started_at_ms),
        is_counted=True,
        is_batch=metrics.service_tier == "batch",
        code=metrics.error_code,
        message=metrics.error_message,
        **counts,
        **{name: getattr(metrics, name) for name in _COPIED},
    )
    return Ended(row, None if metrics.queue_ms is None else month_of(record.timestamp))


def count(connection: Connection, ended: Iterable[Ended]) -> None:
    first = {one.row["id"]: one for one in reversed(list(ended))}
    if not first:
        return
    statement = upsert(connection, usage, _REPLACED, where=~usage.c.is_counted).returning(usage.c.id)
    hours: defaultdict[tuple[Any, ...], Counter[str]] = defaultdict(Counter)
    months: defaultdict[tuple[Any, ...], Counter[str]] = defaultdict(Counter)
    for new_id in connection.scalars(
        statement, with_names_stored(connection, (row for row, _ in first.values()))
    ):
        row, month = first[new_id]
        hour = row["started_ms"] // HOUR_MS * HOUR_MS
        sums = hours[hour, row["team"], row["model"], row["api"], row["key_id"], row["is_batch"]]
        sums.update(requests=1, failed=int(row["status"] == "failed"), unpriced=int(row["cost"] is None))
        sums.update({name: row[name] for name in TOKEN_COLUMNS}, cost=row["cost"] or 0)
        if month:
            tokens = row["prompt_tokens"] + row["completion_tokens"]
            months[row["team"], month].update(tokens=tokens, cost=row["cost"] or 0)
    _add(connection, usage_hours, hours)
    _add(connection, spending, months)


def _add(connection: Connection, table: Table, sums: dict[tuple[Any, ...], Counter[str]]) -> None:
    key = table.primary_key.columns.keys()
    if rows := [dict(zip(key, values, strict=True), **sums[values]) for values in sorted(sums)]:
        connection.execute(upsert(connection, table, sorted(rows[0].keys() - key), adds=True), rows)
