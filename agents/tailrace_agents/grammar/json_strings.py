r"""Rewrites the limits of JSON strings for xgrammar, so that whatever it admits is valid JSON.

xgrammar matches a length, and some patterns, against a string's text as it is written. It then lets through
raw control characters, quotes and backslashes. So each limit becomes a pattern that excludes those.
"""

import json
import re
import sys
from collections.abc import Iterator

from tailrace_agents.grammar.nodes import ESCAPE, Unenforceable, regex_pieces
from tailrace_agents.grammar.schemas import Schema

# Each range of code points includes both of its ends.
Ranges = list[tuple[int, int]]

_NEED_ESCAPES: Ranges = [(0, 0x1F), (0x22, 0x22), (0x5C, 0x5C)]
_CLASSES: dict[str, Ranges] = {
    "d": [(0x30, 0x39)],
    "s": [(0x09, 0x0D), (0x20, 0x20), (0xA0, 0xA0)],
    "w": [(0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)],
}
_CONTROLS = dict(zip("0btnvfr", "\0\b\t\n\v\f\r", strict=True))
_CLASS_ITEM = re.compile(rf"({ESCAPE}|.)(?:-(?!\\[dswDSW])({ESCAPE}|.))?", re.DOTALL)
# xgrammar's own pattern for this format admits a quoted name with escapes that JSON lacks.
_ATOM, _LABEL = "[a-zA-Z0-9_!#$%&'*+/=?^`{|}~-]+", "[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?"
_EMAIL = rf"^{_ATOM}(\.{_ATOM})*@{_LABEL}(\.{_LABEL})*$"
# xgrammar makes an automaton of an ASCII pattern, and fails to compile that if it has a higher count.
_MAX_AUTOMATON_COUNT = 128
_NO_AUTOMATON = "\uffff{0}"


def with_valid_strings(schema: Schema) -> Schema:
    """Return a copy of a simplified schema whose string limits are rewritten as patterns."""
    copy = dict(schema)
    for keyword, value in schema.items():
        if keyword in ("properties", "$defs"):
            copy[keyword] = {name: with_valid_strings(each) for name, each in value.items()}
        elif keyword in ("anyOf", "prefixItems"):
            copy[keyword] = [with_valid_strings(each) for each in value]
        elif keyword in ("items", "additionalProperties") and isinstance(value, dict):
            copy[keyword] = with_valid_strings(value)
    if "minLength" in copy or "maxLength" in copy:
        copy["pattern"] = f"^.{{{int(copy.pop('minLength', 0))},{copy.pop('maxLength', '')}}}$"
    elif copy.get("format") == "email":
        del copy["format"]
        copy["pattern"] = _EMAIL
    if "pattern" in copy:
        copy["pattern"] = _as_written(copy["pattern"])
    return copy


def check_dialect(pattern: str) -> None:
    """Refuse syntax that llguidance reads and xgrammar does not. `upstream` checks only with llguidance."""
    for piece in regex_pieces(pattern):
        if re.fullmatch(r"\(\?[a-zA-Z-]", piece) or {r"\p", r"\P"} & set(re.findall(r"\\.", piece)):
            raise Unenforceable("xgrammar reads neither flags nor Unicode classes in a pattern")


def _as_written(pattern: str) -> str:
    """Turn an anchored pattern for a string's value into a pattern for the text between its quotes."""
    check_dialect(pattern)
    pieces = regex_pieces(pattern)[1:-1]
    counts = (int(count) for piece in pieces if piece[0] == "{" for count in re.findall("[0-9]+", piece))
    is_long = max(counts, default=0) > _MAX_AUTOMATON_COUNT
    return f"^{''.join(map(_piece_as_written, pieces))}{_NO_AUTOMATON if is_long else ''}$"


def _piece_as_written(piece: str) -> str:
    if not (ranges := _matched_by(piece)):
        return piece
    plain = _complement(_complement(ranges) + _NEED_ESCAPES)
    if plain == _complement(_complement(ranges)):
        return piece
    if plain:
        # Offering escapes beside plain characters would make each token's mask a hundred times slower.
        return "[" + "".join(f"\\u{{{low:x}}}-\\u{{{high:x}}}" for low, high in plain) + "]"
    escapes = (json.dumps(chr(code))[1:-1] for low, high in ranges for code in range(low, high + 1))
    return "(" + "|".join(escape.replace("\\", "\\\\") for escape in dict.fromkeys(escapes)) + ")"


def _matched_by(piece: str) -> Ranges:
    """Return the characters that the piece matches, or none if the piece is not a single character."""
    if piece == ".":
        return _complement([])
    if piece[0] == "[" and piece[-1] == "]":
        is_negated = piece[1] == "^"
        ranges = list(_ranges_in(piece[1 + is_negated : -1]))
        return _complement(ranges) if is_negated else ranges
    is_character = len(piece) == 1 or (piece[0] == "\\" and piece != r"\b")
    return _item(piece) if is_character else []


def _ranges_in(items: str) -> Iterator[tuple[int, int]]:
    for first, last in _CLASS_ITEM.findall(items):
        if not last:
            yield from _item(first)
        elif first[1:].lower() in _CLASSES:
            yield from (*_item(first), *_item("-"), *_item(last))
        elif (low := _item(first)[0][0]) <= (high := _item(last)[0][0]):
            yield low, high


def _item(item: str) -> Ranges:
    """Return the code points that a character or an escape matches."""
    name = item[1:] or item
    if item[0] == "\\" and name.lower() in _CLASSES:
        return _CLASSES[name] if name.islower() else _complement(_CLASSES[name.lower()])
    if len(name) > 1:
        code = int(name[1:].strip("{}"), 16)
    else:
        code = ord(_CONTROLS.get(name, name) if item[0] == "\\" else name)
    return [(code, code)]


def _complement(ranges: Ranges) -> Ranges:
    gaps, start = [], 0
    for low, high in [*sorted(ranges), (sys.maxunicode + 1, sys.maxunicode + 1)]:
        if low > start:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return gaps
