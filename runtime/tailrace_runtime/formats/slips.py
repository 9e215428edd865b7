"""The misspellings of a format that still have one sensible reading."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from tailrace_runtime.formats.rows import Json, Literals, Tagged, ToolFormat, joined, markers_of

_FENCE = "```"
_FENCE_LANGUAGES = ("json", "python", "tool_code", "")


def slips_of(row: ToolFormat) -> tuple[ToolFormat, ...]:
    """Return the misspellings that the row lists, and those that follow from its shape."""
    derived = [slip for form in (row, *row.variants) for slip in _without_outer_openers(form)]
    if row.bare:
        derived += _fenced(row)
    return (*row.slips, *derived)


def unopened_calls(row: ToolFormat, names: Iterable[str]) -> list[str]:
    """Return the strings that begin calls of these tools when their only opening tag is missing.

    Each string is a name and the marker after it. The list is empty if `slips_of` can use an inner tag.
    """
    openers = markers_of(row.call_open)
    if row.section_open or row.reasoning or not openers or any("<" in inner for inner in openers[1:]):
        return []
    match row.arguments:
        case Literals(open="{"):
            return [f"{lead}{name}{{" for name in names for lead in ("", *openers[1:])]
        case Tagged(key_open=key_open) if not row.name_close.strip():
            return [name + row.name_close + key_open for name in names]
        case Json() if row.name_close:
            return [name + markers_of(row.name_close)[0] for name in names]
    return []


def _without_outer_openers(row: ToolFormat) -> Iterator[ToolFormat]:
    """Yield forms that begin at an inner tag. Prose may contain that tag, so they need an offered name."""
    openers = markers_of(row.call_open)
    for first in range(0 if row.section_open else 1, len(openers)):
        if "<" in openers[first]:
            yield replace(row, section_open="", call_open=joined(*openers[first:]), bare=True)


def _fenced(row: ToolFormat) -> Iterator[ToolFormat]:
    """Yield forms inside a code block, where models often put calls that have no marker."""
    for language in _FENCE_LANGUAGES:
        yield replace(
            row,
            section_open=joined(_FENCE + language, *markers_of(row.section_open)),
            section_close=joined(*markers_of(row.section_close), _FENCE),
        )
