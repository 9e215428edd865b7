"""The misspellings of a format that still have one sensible reading."""

from collections.abc import Iterator
from dataclasses import replace

from tailrace_runtime.formats.rows import ToolFormat, joined, markers_of

_FENCE = "```"
_FENCE_LANGUAGES = ("json", "python", "tool_code", "")


def slips_of(row: ToolFormat) -> tuple[ToolFormat, ...]:
    """The row's own, and those that follow from its shape."""
    derived = [slip for form in (row, *row.variants) for slip in _without_outer_openers(form)]
    if row.bare:
        derived += _fenced(row)
    return (*row.slips, *derived)


def _without_outer_openers(row: ToolFormat) -> Iterator[ToolFormat]:
    """An inner tag may also stand in prose, so only an offered name makes it a call."""
    openers = markers_of(row.call_open)
    for first in range(0 if row.section_open else 1, len(openers)):
        if "<" in openers[first]:
            yield replace(row, section_open="", call_open=joined(*openers[first:]), bare=True)


def _fenced(row: ToolFormat) -> Iterator[ToolFormat]:
    """A model whose calls have no marker often puts them in a code block."""
    for language in _FENCE_LANGUAGES:
        yield replace(
            row,
            section_open=joined(_FENCE + language, *markers_of(row.section_open)),
            section_close=joined(*markers_of(row.section_close), _FENCE),
        )
