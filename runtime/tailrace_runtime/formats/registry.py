"""Finds a format by name or alias, among the built-in formats and those that installed packages add."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, lru_cache
from importlib.metadata import entry_points
from typing import TypeVar

from tailrace_runtime.errors import UserError
from tailrace_runtime.formats import reasoning, tools
from tailrace_runtime.formats.rows import ReasoningFormat, ToolFormat

ENTRY_POINTS = "tailrace.formats"
Row = TypeVar("Row", ToolFormat, ReasoningFormat)


class UnknownFormat(UserError):
    """No format has the requested name."""


@cache
def added_formats() -> tuple[ToolFormat | ReasoningFormat, ...]:
    """Load the formats that installed packages add, one for each entry point."""
    rows = []
    for entry in sorted(entry_points(group=ENTRY_POINTS), key=lambda entry: entry.name):
        try:
            row = entry.load()
        except Exception as error:
            raise UserError(f"The format {entry.name!r} ({entry.value}) does not load: {error}") from error
        if not isinstance(row, ToolFormat | ReasoningFormat):
            raise UserError(f"The format {entry.name!r} ({entry.value}) is no ToolFormat or ReasoningFormat.")
        rows.append(row)
    return tuple(rows)


def tool_formats() -> tuple[ToolFormat, ...]:
    return (*tools.TOOL_FORMATS, *(row for row in added_formats() if isinstance(row, ToolFormat)))


def reasoning_formats() -> tuple[ReasoningFormat, ...]:
    added = (row for row in added_formats() if isinstance(row, ReasoningFormat))
    return (*reasoning.REASONING_FORMATS, *added)


@lru_cache(maxsize=256)
def tool_format(name: str) -> ToolFormat:
    return _find("tool-call", name, tool_formats(), tools.hunyuan)


@lru_cache(maxsize=256)
def reasoning_format(name: str) -> ReasoningFormat:
    return _find("reasoning", name, reasoning_formats(), reasoning.hunyuan)


def reasoning_in_force(reasoning_parser: str | None, tool_parser: str | None) -> ReasoningFormat | None:
    """Return the reasoning format to use. A tool format that frames or wraps the turn imposes its own."""
    named = reasoning_format(reasoning_parser) if reasoning_parser else None
    implied = tool_format(tool_parser).reasoning if tool_parser else None
    return reasoning_format(implied) if implied else named


def _find(kind: str, name: str, rows: Iterable[Row], with_suffix: Callable[[str, str], Row]) -> Row:
    # A later row wins, so a package can replace a built-in format.
    known: dict[str, Row] = {}
    row: Row
    for row in rows:
        known |= dict.fromkeys(map(_normalised, (*row.aliases, row.name)), row)
    if _normalised(name) in known:
        return known[_normalised(name)]
    if suffixed := re.fullmatch(r"(hy_v[34])(:[\w.-]*)", name):
        return replace(with_suffix(suffixed[1], suffixed[2].removesuffix(":")), name=name)
    names = ", ".join(sorted({found.name for found in known.values()}))
    raise UnknownFormat(f"Unknown {kind} parser {name!r}. The known ones are {names}.")


def _normalised(name: str) -> str:
    return name.strip().lower().replace("-", "_")
