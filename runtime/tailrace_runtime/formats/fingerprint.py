"""A hash of the formats that a stream is parsed with."""

import dataclasses
from functools import lru_cache
from hashlib import blake2b
from typing import Any

from tailrace_runtime.formats.registry import reasoning_in_force, tool_format
from tailrace_runtime.formats.rows import markers_of
from tailrace_schemas.records.job import Parsing

# Increase this when a change to the parsers' code gives other events for the same tokens and formats.
PARSER_REVISION = 1
# These fields only help to find a format.
_LOOKUP_FIELDS = ("aliases", "signature")


def parser_fingerprint(parsing: Parsing) -> str:
    """Return a hash that two processes share only if they parse the stream alike. Raises `UnknownFormat`."""
    return _fingerprint(parsing.tool_parser, parsing.reasoning_parser, bool(parsing.tools))


@lru_cache(maxsize=256)
def _fingerprint(tool_parser: str | None, reasoning_parser: str | None, has_tools: bool) -> str:
    tools = tool_format(tool_parser) if tool_parser and has_tools else None
    described = _describe((PARSER_REVISION, tools, reasoning_in_force(reasoning_parser, tool_parser)))
    return blake2b(repr(described).encode(), digest_size=6).hexdigest()


def _describe(value: Any) -> Any:
    """Describe a format for hashing. Unlike `repr`, this shows where a joined literal allows whitespace."""
    if dataclasses.is_dataclass(value):
        fields = {name: _describe(item) for name, item in vars(value).items() if name not in _LOOKUP_FIELDS}
        return type(value).__name__, fields
    if isinstance(value, tuple):
        return [_describe(item) for item in value]
    return (value, markers_of(value)) if isinstance(value, str) else value
