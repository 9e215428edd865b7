"""Format rows, compiled once into the markers that the parsers look for."""

from dataclasses import replace
from functools import lru_cache

from tailrace_pipeline.text.jail import markers
from tailrace_runtime.formats import (
    INDEX,
    Envelope,
    Json,
    Literals,
    Nested,
    ReasoningFormat,
    Tagged,
    ToolFormat,
    markers_of,
    reasoning_in_force,
    slips_of,
    tool_format,
)


def distinctive(strings: tuple[str, ...]) -> tuple[str, ...]:
    """Drop markers of one or two characters, which are punctuation that means nothing out of context."""
    return tuple(string for string in strings if len(string) > 2)


def tags_among(strings: tuple[str, ...]) -> tuple[str, ...]:
    """Return the distinctive markers without code fences, which also occur in prose."""
    return tuple(string for string in distinctive(strings) if string.strip("`"))


def key_opener(row: ToolFormat) -> str:
    """Return the marker that a call's arguments begin with."""
    match row.arguments:
        case Tagged(key_open=opener):
            return opener.removesuffix('"')
        case Nested(prefix=prefix):
            return prefix + "<"
        case Literals(open=opener):
            return opener
        case Json() | Envelope():
            return "{"


class Spelling:
    """One way to write calls: a row, or one of its variants or slips."""

    def __init__(self, row: ToolFormat, plan: "Plan", is_slip: bool = False) -> None:
        self.row, self.is_slip = row, is_slip
        self.frame_ends, self.any_closer = plan.frame_ends, plan.any_closer
        # A name in an attribute may be quoted in any way, so its quote is not part of the marker.
        self.name_is_attribute = row.call_open.endswith('"')
        self.section_open = markers_of(row.section_open)
        self.call_open = tuple(marker.removesuffix('"') for marker in markers_of(row.call_open))
        self.name_close = tuple(marker for marker in markers_of(row.name_close) if INDEX not in marker)
        self.call_close = markers_of(row.call_close)
        self.section_close = markers_of(row.section_close)
        self.separator = markers(*markers_of(row.separator))
        self.key_open = key_opener(row)
        self.opener = (*self.section_open, *self.call_open, "{")[0]
        # These markers show that a call is over, even if its arguments or some closers are missing.
        self.closers = distinctive((*self.call_close, *self.section_close, *plan.frame_ends))
        self.openers = distinctive((*self.section_open[:1], *self.call_open[:1]))
        self.ends = (*self.closers, *self.openers, *row.ignored, *plan.closers)
        self.after_value = markers(self.key_open, *self.closers, *self.openers)
        padded = tuple("\n" + closer for closer in self.closers if "\n" + closer in row.call_close)
        self.json_ends = (*self.ends, *padded)


class Plan:
    """The markers for one tool format and one reasoning format. `tools` is None if calls are not parsed."""

    def __init__(self, tools: ToolFormat | None, reasoning: ReasoningFormat | None) -> None:
        self.tools = tools
        self.reasoning = reasoning
        self.frames = frames = reasoning.frames if reasoning else None
        self.closers = reasoning.closers if reasoning and not frames else ()
        self.frame_ends = (*frames.ends, frames.start) if frames else ()
        self.framed = bool(tools and frames and tools.reasoning)
        rows = (tools, *tools.variants) if tools else ()
        slips = slips_of(tools) if tools else ()
        closers = (markers_of(row.call_close) + markers_of(row.section_close) for row in (*rows, *slips))
        self.any_closer = markers(*(closer for some in closers for closer in tags_among(some)))
        self.spellings = [Spelling(row, self) for row in rows] + [Spelling(row, self, True) for row in slips]
        # DeepSeek V3.1's name stands where V3 has the word `function`, so the longer opening is tried first.
        self.spellings.sort(key=lambda spelling: -len(spelling.call_open))
        self.by_opener: dict[str, list[Spelling]] = {}
        for spelling in () if self.framed else self.spellings:
            for opener in {spelling.opener, spelling.row.lead + spelling.opener}:
                self.by_opener.setdefault(opener, []).append(spelling)
        self.ignored = reasoning.ignored if reasoning else ()
        self._resumed: dict[Spelling, Spelling] = {}

    def inside_section(self, spelling: Spelling) -> Spelling:
        """Return the spelling of further calls, after prose or a slip has interrupted a section."""
        if not spelling.section_open:
            return spelling
        if spelling not in self._resumed:
            row = replace(spelling.row, section_open="", bare=not distinctive(spelling.call_open))
            self._resumed[spelling] = Spelling(row, self)
        return self._resumed[spelling]


@lru_cache(maxsize=256)
def plan_for(tool_parser: str | None, reasoning_parser: str | None, has_tools: bool) -> Plan:
    tools = tool_format(tool_parser) if tool_parser and has_tools else None
    return Plan(tools, reasoning_in_force(reasoning_parser, tool_parser))
