"""Totals and percentiles of the table `requests`. SQLite sorts on disk, so they are exact at any size."""

import sqlite3
from collections.abc import Iterator, Sequence
from typing import Any, Literal, TypeAlias

from tailrace.analytics.selection import Row

Grouping: TypeAlias = Literal[
    "model",
    "version",
    "model_version",
    "route",
    "key",
    "user",
    "api",
    "status",
    "error",
    "engine",
    "tier",
    "batch",
    "day",
    "hour",
    "total",
]
_GROUPS = {
    "version": "model_version",
    "key": "key_name",
    "error": "error_code",
    "tier": "service_tier",
    "batch": "batch_id",
    "day": "strftime('%Y-%m-%d', started_at_ms / 1000, 'unixepoch')",
    "hour": "strftime('%Y-%m-%dT%H:00Z', started_at_ms / 1000, 'unixepoch')",
}
_SUMMED = ("prompt_tokens", "completion_tokens", "cached_tokens", "reasoning_tokens")
_TOTALS = {
    "requests": "1",
    **{status: f"status = '{status}'" for status in ("completed", "cancelled", "failed")},
    "migrated": "attempts > 1",
    **{name: name for name in (*_SUMMED, "tool_calls", "malformed_tool_calls")},
}
_LATENCIES = ("queue", "ttft", "duration", "itl_mean", "jailed")
_PERCENTILES = (50, 90, 99)


def summary_columns(by: Sequence[str]) -> dict[str, type]:
    return {
        **dict.fromkeys(group_names(by), str),
        **dict.fromkeys(_TOTALS, int),
        "jailed_ms": float,
        **{f"{name}_p{percent}_ms": float for name in _LATENCIES for percent in _PERCENTILES},
    }


def summarise(db: sqlite3.Connection, by: Sequence[str]) -> Iterator[Row]:
    """Yield one row per group, or a single row if there are no groups."""
    groups = [_GROUPS.get(name, name) for name in group_names(by)]
    keys = ", ".join(groups)
    figures = [f"CAST(total({value}) AS INTEGER)" for value in _TOTALS.values()]
    figures.append("round(total(jailed_ms), 3)")
    query = f"SELECT {', '.join(groups + figures)} FROM requests"
    if groups:
        query += f" GROUP BY {keys} ORDER BY {keys}"
    ranked = [_percentiles(db, groups, f"{name}_ms") for name in _LATENCIES]
    columns = summary_columns(by)
    for values in db.execute(query):
        latencies = [value for latency in ranked for value in next(latency, [None] * len(_PERCENTILES))]
        yield dict(zip(columns, [*values, *latencies], strict=True))


def group_names(by: Sequence[str]) -> list[str]:
    return [name for name in dict.fromkeys(by) if name != "total"]


def nearest_ranks(size: int, percentiles: tuple[int, ...]) -> list[int]:
    """Return the place of each percentile among `size` sorted values, counting from 1."""
    return [-(-size * percent // 100) for percent in percentiles]


def _percentiles(db: sqlite3.Connection, groups: list[str], column: str) -> Iterator[list[Any]]:
    """Yield each group's nearest-rank percentiles, in order. Requests without a value are left out."""
    keys = ", ".join(groups or ["NULL"])
    values = db.execute(f"SELECT {column} FROM requests WHERE {column} NOTNULL ORDER BY {keys}, {column}")
    for (size,) in db.execute(f"SELECT count({column}) FROM requests GROUP BY {keys} ORDER BY {keys}"):
        ranks = nearest_ranks(size, _PERCENTILES)
        found = {
            rank: value for rank, (value,) in zip(range(1, size + 1), values, strict=False) if rank in ranks
        }
        yield [found.get(rank) for rank in ranks]
