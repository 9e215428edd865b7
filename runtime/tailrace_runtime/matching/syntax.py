"""Parses the structure of a pattern that RE2 has accepted.

Whatever matches one character stays a piece of pattern, so RE2 alone knows classes, escapes and letter case.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

_TOKEN = re.compile(
    r"""(?P<repeat> (?: [*+?] | \{ (?P<least>0|[1-9][0-9]*) (?P<comma>,)? (?P<most>0|[1-9][0-9]*)? \} )
                    (?P<lazy>\?)? )
      | (?P<flags> \(\? (?P<on>[imsU]*) -? (?P<off>[imsU]*) [:)] )
      | (?P<open> \( (?: \?P?<[^>]*> )? )
      | (?P<close> \) )
      | (?P<bar> \| )
      | (?P<assertion> [$^] | \\[AzbB] )
      | (?P<quotation> \\Q (?P<quoted>.*?) (?: \\E | \Z ) )
      | (?P<character> \. | \[ \^? \]?+ (?: \[:\^?[a-z]+:\] | \\. | [^\]] )* \]
                     | \\ (?: [pPx]\{[^}]*\} | [pP]. | x.. | [0-7]{1,3} | . ) )
      | (?P<literal> . )""",
    re.VERBOSE | re.DOTALL,
)
MAX_DEPTH = 50
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


@dataclass(frozen=True, slots=True)
class Character:
    pattern: str


@dataclass(frozen=True, slots=True)
class Assertion:
    r"""`\A`, `\z`, `\b`, `\B`, or `^` and `$` for the ends of a line."""

    kind: str


@dataclass(frozen=True, slots=True)
class Sequence:
    items: list["Node"]


@dataclass(frozen=True, slots=True)
class Alternatives:
    items: list["Node"]


@dataclass(frozen=True, slots=True)
class Repeat:
    item: "Node"
    least: int
    most: int | None
    is_lazy: bool


@dataclass(frozen=True, slots=True)
class Group:
    item: "Node"
    number: int


Node: TypeAlias = Character | Assertion | Sequence | Alternatives | Repeat | Group


def parse(pattern: str) -> Node:
    return _Parser(_TOKEN.finditer(pattern)).alternatives(frozenset(), 0)


class _Parser:
    def __init__(self, tokens: Iterator[re.Match[str]]) -> None:
        self._tokens, self._groups = tokens, 0

    def alternatives(self, flags: frozenset[str], depth: int) -> Node:
        """Read up to the parenthesis that closes the present group."""
        if depth > MAX_DEPTH:
            raise ValueError(f"its groups are nested more than {MAX_DEPTH} deep")
        branches: list[list[Node]] = [[]]
        for token in self._tokens:
            items, text = branches[-1], token[0]
            match token.lastgroup:
                case "close":
                    break
                case "bar":
                    branches.append([])
                case "open":
                    number = self._groups = self._groups + 1
                    items.append(Group(self.alternatives(flags, depth + 1), number))
                case "flags" if text.endswith(":"):
                    items.append(self.alternatives(_changed(flags, token), depth + 1))
                case "flags":
                    flags = _changed(flags, token)
                case "repeat":
                    items[-1] = Repeat(items[-1], *_counts(token), bool(token["lazy"]) != ("U" in flags))
                case "assertion":
                    items.append(
                        Assertion(text if "m" in flags else {"^": r"\A", "$": r"\z"}.get(text, text))
                    )
                case "character":
                    items.append(_character(text, flags))
                case _:
                    literals = text if token["quoted"] is None else token["quoted"]
                    items += [_character(rf"\x{{{ord(literal):x}}}", flags) for literal in literals]
        sequences: list[Node] = [Sequence(items) for items in branches]
        return Alternatives(sequences) if len(sequences) > 1 else sequences[0]


def _changed(flags: frozenset[str], token: re.Match[str]) -> frozenset[str]:
    return flags.union(token["on"]).difference(token["off"])


def _counts(token: re.Match[str]) -> tuple[int, int | None]:
    if not token["least"]:
        return _COUNTS[token[0][0]]
    most = token["most"] if token["comma"] else token["least"]
    return int(token["least"]), int(most) if most else None


def _character(pattern: str, flags: frozenset[str]) -> Character:
    if pattern == r"\C":
        raise ValueError(r"\C can match half of a character")
    return Character(f"(?{''.join(sorted(flags & {'i', 's'}))}:{pattern})")


def may_be_empty(node: Node) -> bool:
    match node:
        case Sequence(items):
            return all(map(may_be_empty, items))
        case Alternatives(items):
            return any(map(may_be_empty, items))
        case Repeat(item, least):
            return least == 0 or may_be_empty(item)
        case Group(item):
            return may_be_empty(item)
    return isinstance(node, Assertion)


def prefers_empty(node: Node) -> bool:
    """Return whether the node tries to match nothing before it tries to match something."""
    if not may_be_empty(node):
        return False
    match node:
        case Sequence(items):
            return any(map(prefers_empty, items))
        case Alternatives(items):
            return any(map(may_be_empty, items[:-1])) or prefers_empty(items[-1])
        case Repeat(item, _, _, is_lazy):
            return is_lazy or prefers_empty(item)
    return isinstance(node, Group) and prefers_empty(node.item)


def always_captures(node: Node) -> bool:
    """Return whether every match has a group that is not empty."""
    match node:
        case Sequence(items):
            return any(map(always_captures, items))
        case Alternatives(items):
            return all(map(always_captures, items))
        case Repeat(item, least):
            return least > 0 and always_captures(item)
    return isinstance(node, Group) and not may_be_empty(node)


def longest_context(node: Node) -> float:
    """Return the most characters that a match can have outside its groups."""
    match node:
        case Sequence(items):
            return sum(map(longest_context, items))
        case Alternatives(items):
            return max(map(longest_context, items))
        case Repeat(item, _, most) if each := longest_context(item):
            return each * (float("inf") if most is None else most)
    return int(isinstance(node, Character))
