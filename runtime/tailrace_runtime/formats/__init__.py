"""What model families write when they reason or call a tool, as data for parsers, grammars and prompts."""

from tailrace_runtime.formats.detection import detect_formats, reasoning_state
from tailrace_runtime.formats.registry import (
    UnknownFormat,
    reasoning_format,
    reasoning_formats,
    reasoning_in_force,
    tool_format,
    tool_formats,
)
from tailrace_runtime.formats.rows import (
    CALL_ID,
    INDEX,
    NAME,
    Envelope,
    Frames,
    Json,
    Literals,
    Nested,
    ReasoningFormat,
    Tagged,
    ToolFormat,
    joined,
    markers_of,
)
from tailrace_runtime.formats.slips import slips_of, unopened_calls

__all__ = [
    "CALL_ID",
    "INDEX",
    "NAME",
    "Envelope",
    "Frames",
    "Json",
    "Literals",
    "Nested",
    "ReasoningFormat",
    "Tagged",
    "ToolFormat",
    "UnknownFormat",
    "detect_formats",
    "joined",
    "markers_of",
    "reasoning_format",
    "reasoning_formats",
    "reasoning_in_force",
    "reasoning_state",
    "slips_of",
    "tool_format",
    "tool_formats",
    "unopened_calls",
]
