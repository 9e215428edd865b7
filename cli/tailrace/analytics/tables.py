"""Formats rows for a terminal."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from tailrace.analytics.output import printable
from tailrace.analytics.selection import Row
from tailrace.analytics.times import show_time

ROWS_PER_PAGE = 1000
LONGEST_NAME = 60
# Heading, and the columns that it shows.
_SUMMARY = {
    "requests": ["requests"],
    "failed": ["failed"],
    "cancelled": ["cancelled"],
    "prompt": ["prompt_tokens"],
    "cached": ["cached_tokens"],
    "completion": ["completion_tokens"],
    "ttft p50/p99": ["ttft_p50_ms", "ttft_p99_ms"],
    "itl p50/p99": ["itl_mean_p50_ms", "itl_mean_p99_ms"],
    "duration p50/p99": ["duration_p50_ms", "duration_p99_ms"],
    "jailed p50/p99": ["jailed_p50_ms", "jailed_p99_ms"],
}


def summary_table(rows: Iterable[Row], groups: list[str]) -> Iterator[str]:
    lines = (
        [_cell(row[name]) for name in groups]
        + ["/".join(_cell(row[name]) for name in names) for names in _SUMMARY.values()]
        for row in rows
    )
    while page := list(islice(lines, ROWS_PER_PAGE)):
        page.insert(0, [*groups, *_SUMMARY])
        widths = [max(map(len, column)) for column in zip(*page, strict=True)]
        for cells in page:
            yield "  ".join(
                cell.ljust(width) if index < len(groups) else cell.rjust(width)
                for index, (cell, width) in enumerate(zip(cells, widths, strict=True))
            )


def request_line(row: Row) -> str:
    words = [show_time(row["started_at_ms"])]
    words += [_cell(row[name]) for name in ("request_id", "model", "status")]
    words.append(_cell(row["error_code"] or row["finish_reason"]))
    words.append(f"tokens={row['prompt_tokens']}+{row['completion_tokens']}")
    words += [f"{name}={_cell(row[name])}" for name in ("ttft_ms", "duration_ms", "key_name") if row[name]]
    return " ".join(words + ["replayed"] * row["replayed"])


def _cell(value: Any) -> str:
    if isinstance(value, str):
        text = printable(" ".join(value.split()))
        return text if len(text) <= LONGEST_NAME else text[: LONGEST_NAME - 1] + "…"
    if value is None:
        return "-"
    return f"{value:,.1f}" if isinstance(value, float) and value < 100 else f"{value:,.0f}"
