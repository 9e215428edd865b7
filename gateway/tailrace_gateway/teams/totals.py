"""Adds up usage. Whole hours come from `usage_hours`, so a month costs little more than an hour."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Table, case, func, literal_column, select

from tailrace_gateway.errors import ApiError
from tailrace_runtime.database.digests import user_digests
from tailrace_runtime.database.tables import usage, usage_hours, user_names
from tailrace_runtime.database.usage_rows import TOKEN_COLUMNS, as_text
from tailrace_runtime.kafka.topics import HOUR_MS

BUCKET_MS = {"1m": 60_000, "1h": HOUR_MS, "1d": 24 * HOUR_MS}
END_OF_TIME_MS = (1 << 44) // HOUR_MS * HOUR_MS
MAX_GROUPS = 100_000
_ROW_SUMS: dict[str, ColumnElement[Any]] = {
    "requests": usage.c.requests,
    "failed": case((usage.c.status == "failed", 1), else_=0),
    "unpriced": case((usage.c.cost.is_(None), 1), else_=0),
    **{name: usage.c[name] for name in (*TOKEN_COLUMNS, "cost")},
}


class Range(NamedTuple):
    """Requests by their start, and by the values that each named column must have. `user` takes names."""

    since_ms: int
    until_ms: int
    filters: Mapping[str, Collection[Any]]

    def conditions(self, table: Table) -> list[ColumnElement[bool]]:
        found = [table.c.started_ms >= self.since_ms, table.c.started_ms < self.until_ms]
        for name, wanted in self.filters.items():
            values = [as_text(value) if isinstance(value, str) else value for value in wanted]
            column, values = (
                (table.c.user_digest, list(user_digests(wanted)))
                if name == "user"
                else (table.c[name], values)
            )
            found.append(column.in_(values))
        return found


def read_totals(
    connection: Connection, chosen: Range, bucket_ms: int | None, group_by: Sequence[str]
) -> list[dict[str, Any]]:
    """Return the sums for each bucket and group that has a request, in order."""
    first_hour, last_hour = -(-chosen.since_ms // HOUR_MS) * HOUR_MS, chosen.until_ms // HOUR_MS * HOUR_MS
    parts = [(usage, chosen)]
    if first_hour < last_hour and bucket_ms != BUCKET_MS["1m"] and "user" not in (*group_by, *chosen.filters):
        parts = [
            (usage, chosen._replace(until_ms=first_hour)),
            (usage_hours, chosen._replace(since_ms=first_hour, until_ms=last_hour)),
            (usage, chosen._replace(since_ms=last_hour)),
        ]
    totals: defaultdict[tuple[Any, ...], Counter[str]] = defaultdict(Counter)
    for table, part in parts:
        for key, sums in _sums(connection, table, part, bucket_ms, group_by):
            totals[key].update(sums)
    return [
        {
            "start_time": key[0] * bucket_ms // 1000 if bucket_ms else None,
            **{name: None if value == "" else value for name, value in zip(group_by, key[1:], strict=True)},
            **{name: int(totals[key][name]) for name in _ROW_SUMS},
            "cost": round(totals[key]["cost"], 9),
        }
        for key in sorted(totals)
    ]


def _sums(
    connection: Connection, table: Table, part: Range, bucket_ms: int | None, group_by: Sequence[str]
) -> list[tuple[tuple[Any, ...], dict[str, Any]]]:
    # PostgreSQL would not see that two parameters in the select list and in GROUP BY are the same.
    bucket = table.c.started_ms.op("/")(literal_column(str(bucket_ms or END_OF_TIME_MS)))
    user = func.coalesce(user_names.c.name, literal_column("''"))
    groups = [bucket, *(user if name == "user" else table.c[name] for name in group_by)]
    summed = _ROW_SUMS.values() if table is usage else (table.c[name] for name in _ROW_SUMS)
    query = select(*groups, *map(func.sum, summed)).select_from(table).where(*part.conditions(table))
    if table is usage:
        query = query.where(usage.c.is_counted)
    if "user" in group_by:
        query = query.outerjoin(user_names, user_names.c.digest == usage.c.user_digest)
    rows = connection.execute(query.group_by(*groups).limit(MAX_GROUPS + 1)).all()
    if len(rows) > MAX_GROUPS:
        message = f"That makes over {MAX_GROUPS} sums. Ask for a shorter time, wider buckets or fewer groups."
        raise ApiError(400, message, param="group_by", code="invalid_value")
    size = len(groups)
    return [
        (tuple(row[:size]), {name: value or 0 for name, value in zip(_ROW_SUMS, row[size:], strict=True)})
        for row in rows
    ]
