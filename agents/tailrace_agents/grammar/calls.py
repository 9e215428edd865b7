"""The grammar of tool calls, as a row of the format table describes them."""

import json
import re

from tailrace_agents.grammar.arguments import arguments_grammar, escape_attribute
from tailrace_agents.grammar.nodes import (
    JsonValue,
    Node,
    Prose,
    Regex,
    Seq,
    either,
    exactly,
    optional,
    repeat,
    seq,
)
from tailrace_agents.grammar.schemas import Schema
from tailrace_runtime import formats

_NUMBER = Regex("[0-9]{1,4}")
_PLACEHOLDERS = {formats.INDEX: _NUMBER, formats.CALL_ID: Regex("[A-Za-z0-9]{9}")}
_PLACEHOLDER = re.compile(f"({'|'.join(map(re.escape, (*_PLACEHOLDERS, formats.NAME)))})")


def call_grammar(row: formats.ToolFormat, name: str, schema: Schema) -> Node:
    syntax = row.arguments
    if isinstance(syntax, formats.Envelope):
        body = _envelope(syntax, name, schema)
    else:
        written = escape_attribute(name) if getattr(syntax, "escaped_attributes", False) else name
        arguments = arguments_grammar(row, schema)
        body = seq(row.name_prefix, written, row.name_suffix, _literal(row.name_close, name), arguments)
    call = seq(row.call_open, body, row.call_close)
    if row.frame_open:
        return seq(_literal(row.frame_open, name), row.section_open, call, row.section_close, row.frame_close)
    return call


def _literal(text: str, name: str) -> Node:
    fillings: dict[str, Node] = {**_PLACEHOLDERS, formats.NAME: name}
    return seq(*(fillings.get(piece, piece) for piece in _PLACEHOLDER.split(text)))


def _envelope(syntax: formats.Envelope, name: str, schema: Schema) -> Node:
    colon, comma = (":", ",") if syntax.compact else (": ", ", ")
    quoted = json.dumps(name, ensure_ascii=False)
    index = seq(f'"{syntax.index_key}"{colon}"', _NUMBER, f'"{comma}') if syntax.index_key else ""
    key = f'"{syntax.name_key}"{colon}{quoted}{comma}"{syntax.arguments_key}"' if syntax.name_key else quoted
    return seq("{", index, key, colon, JsonValue(schema), "}")


class Calls:
    """The grammar of one turn's calls, built from the grammar of each tool's call."""

    def __init__(self, row: formats.ToolFormat, calls: dict[str, Node], parallel: bool) -> None:
        self._row, self._calls, self._parallel = row, calls, parallel and row.parallel
        self._call = either(*calls.values())
        framed = bool(row.frame_open)
        self._open = "" if framed else row.section_open
        more = repeat(seq(row.frame_separator if framed else row.separator, self._call))
        # Where `end_of_turn` is an end-of-sequence token, it is not text, and the grammar ends before it.
        self._rest = seq(
            more if self._parallel else "", "" if framed else row.section_close, optional(row.end_of_turn)
        )

    def alone(self) -> Node:
        return seq(self._open, self._call, self._rest)

    def amid_text(self) -> Node:
        """Allow any text, but require a valid call after anything that opens one."""
        # In a format with no marker, each slip contains a plain call, so the slips need no separate ban.
        slips = () if self._row.bare else formats.slips_of(self._row)
        others = tuple(dict.fromkeys(filter(None, map(_opener, (*self._row.variants, *slips)))))
        if self._row.bare:
            return self._instead_of_text(others)
        opener = _opener(self._row)
        others = tuple(other for other in others if other not in opener)
        # The parser also takes these for calls, at the start of the answer and after another call.
        others += tuple(formats.unopened_calls(self._row, self._calls))
        first = either(*(_after(opener, seq(self._open, call)) for call in self._calls.values()))
        section = seq(Prose(opener, others), first, self._rest)
        return seq(repeat(section, 0, None if self._parallel else 1), Prose(None, (opener, *others)))

    def _instead_of_text(self, others: tuple[str, ...]) -> Node:
        """Allow either calls or prose. With no marker, only a tool's name tells them apart."""
        firsts, triggers = [], []
        for name, call in self._calls.items():
            whole = seq(self._open, call)
            head = whole.parts[0] if isinstance(whole, Seq) else whole
            assert isinstance(head, str)
            named = re.search(rf"{re.escape(name)}(\(|\"[,:] ?(?!\"{re.escape(name)}\"))", head)
            trigger = head[: named.start() + len(name) + 1] if named else head
            # The trigger is one lexeme, so that llguidance can follow it and the prose in parallel.
            firsts.append(seq(Regex(exactly(trigger)), _after(trigger, whole)))
            triggers += [trigger, trigger.replace(" ", "")]
        return either(
            seq(either(*firsts), self._rest), Prose(None, tuple(dict.fromkeys((*triggers, *others))))
        )


def call_openers(row: formats.ToolFormat) -> list[str]:
    """Return every marker that the parser takes for the start of a call."""
    return list(filter(None, map(_opener, (row, *row.variants, *formats.slips_of(row)))))


def _opener(row: formats.ToolFormat) -> str:
    markers = formats.markers_of(row.section_open or row.call_open)
    return markers[0] if markers else ""


def _after(prefix: str, node: Node) -> Node:
    head, *tail = node.parts if isinstance(node, Seq) else (node,)
    assert isinstance(head, str) and head.lstrip().startswith(prefix)
    return seq(head.lstrip().removeprefix(prefix), *tail)
