"""A grammar tree that is independent of xgrammar and llguidance. A `str` node is a literal.

The tree describes text, as the parsers read it: a marker matches as one special token or as several.
"""

import re
from dataclasses import dataclass
from typing import Any, TypeAlias


@dataclass(frozen=True, eq=False)
class Seq:
    parts: tuple["Node", ...]


@dataclass(frozen=True, eq=False)
class Or:
    options: tuple["Node", ...]


@dataclass(frozen=True, eq=False)
class Repeat:
    node: "Node"
    least: int
    most: int | None


@dataclass(frozen=True)
class Prose:
    """Any text that holds none of `avoid`, up to and including the first `until`, or else to the end."""

    until: str | None = None
    avoid: tuple[str, ...] = ()


@dataclass(frozen=True)
class Regex:
    """A full match of `pattern` followed by `until`. The match does not run past `until`."""

    pattern: str
    until: str = ""


@dataclass(frozen=True, eq=False)
class JsonValue:
    schema: dict[str, Any]


@dataclass(frozen=True)
class Source:
    """A client's own grammar, in Lark or EBNF."""

    text: str


@dataclass(frozen=True, eq=False)
class Tag:
    """The `format` of a client's own structural tag, which only xgrammar reads."""

    format: dict[str, Any]


Node: TypeAlias = str | Seq | Or | Repeat | Prose | Regex | JsonValue | Source | Tag


class Unenforceable(Exception):
    """No grammar can be made; the message says why."""


def seq(*nodes: Node) -> Node:
    parts: list[Node] = []
    for node in nodes:
        for part in node.parts if isinstance(node, Seq) else (node,):
            if isinstance(part, str) and parts and isinstance(parts[-1], str):
                parts[-1] += part
            elif part != "":
                parts.append(part)
    return Seq(tuple(parts)) if len(parts) > 1 else parts[0] if parts else ""


def either(*nodes: Node) -> Node:
    options = tuple(dict.fromkeys(nodes))
    assert options
    if "" in options and len(options) > 1:
        return optional(either(*(option for option in options if option != "")))
    return Or(options) if len(options) > 1 else options[0]


def repeat(node: Node, least: int = 0, most: int | None = None) -> Node:
    return "" if node == "" or most == 0 else Repeat(node, least, most)


def optional(node: Node) -> Node:
    return repeat(node, 0, 1)


def joined(node: Node, separator: Node, least: int = 1, most: int | None = None) -> Node:
    if most == 0:
        return ""
    some = seq(node, repeat(seq(separator, node), max(least - 1, 0), None if most is None else most - 1))
    return some if least else optional(some)


def exactly(text: str) -> str:
    """Return a pattern that matches the text literally in both libraries."""
    return re.sub(r"[][\\.*+?(){}|^$]", r"\\\g<0>", text)


def regex_pieces(pattern: str) -> list[str]:
    """Split a pattern into escapes, classes, counts, the openers of special groups, and characters."""
    return _REGEX_PIECES.findall(pattern)


def unanchored(pattern: str) -> str:
    """Remove the anchors. Both libraries match the whole text, and neither reliably accepts anchors."""
    return "".join(
        _without_set_syntax(piece) for piece in regex_pieces(pattern) if piece not in _STARTS | _ENDS
    )


def _without_set_syntax(piece: str) -> str:
    """Escape `[` and `&` in a class. JSON Schema reads them as characters, llguidance as set operations."""
    if not piece.startswith("["):
        return piece
    return "[" + re.sub(r"\\.|[\[&]", lambda found: found[0] if found[0][1:] else "\\" + found[0], piece[1:])


def anchored(pattern: str) -> str:
    """Anchor a JSON Schema pattern, which may match anywhere, since xgrammar matches the whole string."""
    pieces = set(regex_pieces(pattern))
    return f"^{'' if pieces & _STARTS else '.*'}({unanchored(pattern)}){'' if pieces & _ENDS else '.*'}$"


def check_pattern(pattern: str) -> None:
    """Refuse too many repeats, and look-aheads, which neither library enforces and xgrammar ignores."""
    check_repeats(pattern)
    if {"(?=", "(?!"} & set(regex_pieces(pattern)):
        raise Unenforceable("a look-ahead in a pattern cannot be enforced")


def check_repeats(source: str) -> None:
    """Limit repeats in a client's regex or grammar. The libraries expand them, and can run out of memory."""
    groups, last = [1], 1  # The most copies of anything in each open group, and of the last item.
    for piece in _PIECES.findall(source):
        if piece[0] in "{~" and (counts := re.findall(r"[0-9]+", piece)):
            last *= max(1, *(int(count[:12]) for count in counts))
        elif piece == "(":
            last = 1
            groups.append(last)
        else:
            last = groups.pop() if piece == ")" and len(groups) > 1 else 1
        groups[-1] = max(groups[-1], last)
        if last > MAX_REPEATS:
            raise Unenforceable(f"it repeats something more than {MAX_REPEATS:,} times")


MAX_REPEATS = 10_000
# An escape, a character class, a count of repeats as a regex or Lark writes it, or one character.
_PIECES = re.compile(r"\\[xu]\{\w+}|\\.|\[(?:\\.|[^][\\])*]|\{[0-9\s,]+}|~\s*[0-9][0-9\s.]*|.", re.DOTALL)
ESCAPE = r"\\[xu]\{[0-9a-fA-F]{1,6}}|\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\."
_REGEX_PIECES = re.compile(rf"{ESCAPE}|\[(?:\\.|[^]\\])*+]?|\{{[0-9,]+}}|\(\?[=!a-zA-Z-]|.", re.DOTALL)
_STARTS, _ENDS = {"^", r"\A"}, {"$", r"\z", r"\Z"}
# The whitespace between two markers. It is bounded, or a small model would pad until its tokens run out.
GAP = repeat(either("\n", " "), 0, 2)
# Whitespace inside JSON is bounded too, to a line break and an indent of this many spaces.
MAX_INDENT = 16
