"""Formats rows for a terminal."""

from collections.abc import Container, Iterable, Iterator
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
        [cell(row[name]) for name in groups]
        + ["/".join(cell(row[name]) for name in names) for names in _SUMMARY.values()]
        for row in rows
    )
    while page := list(islice(lines, ROWS_PER_PAGE)):
        yield from aligned([[*groups, *_SUMMARY], *page], range(len(groups)))


def plain_table(rows: list[Row], columns: list[str]) -> Iterator[str]:
    """Yield a heading and the rows, with text to the left and numbers to the right."""
    texts = [index for index, name in enumerate(columns) if any(isinstance(row[name], str) for row in rows)]
    return aligned([columns, *([_named_cell(name, row[name]) for name in columns] for row in rows)], texts)


def dollars(amount: float) -> str:
    """Show cents, or as much of a smaller amount as tells it from nothing."""
    return f"{amount:,.6f}" if 0 < amount < 0.01 else f"{amount:,.2f}"


def aligned(lines: list[list[str]], left_columns: Container[int]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for cells in lines:
        yield "  ".join(
            text.ljust(width) if index in left_columns else text.rjust(width)
            for index, (text, width) in enumerate(zip(cells, widths, strict=True))
        ).rstrip()


def request_line(row: Row) -> str:
    words = [show_time(row["started_at_ms"])]
    words += [cell(row[name]) for name in ("request_id", "model", "status")]
    words.append(cell(row["error_code"] or row["finish_reason"]))
    words.append(f"tokens={row['prompt_tokens']}+{row['completion_tokens']}")
    words += [f"{name}={cell(row[name])}" for name in ("ttft_ms", "duration_ms", "key_name") if row[name]]
    return " ".join(words + ["replayed"] * row["replayed"] + ["mirror"] * bool(row["mirror_of"]))


def _named_cell(name: str, value: Any) -> str:
    if value is not None and name in ("cost", "budget"):
        return dollars(value)
    # An id is of use only whole.
    return printable(value) if name == "id" else cell(value)


def cell(value: Any) -> str:
    if isinstance(value, str):
        text = printable(" ".join(value.split()))
        return text if len(text) <= LONGEST_NAME else text[: LONGEST_NAME - 1] + "…"
    if value is None:
        return "-"
    return f"{value:,.1f}" if isinstance(value, float) and value < 100 else f"{value:,.0f}"
