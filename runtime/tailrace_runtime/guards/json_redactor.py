"""Applies rules to JSON as it arrives, and keeps it valid.

The rules see the text with its escapes decoded. It is cut at commas and brackets, so a key and its value are
one text, and a greedy pattern cannot run on into the next value. Quotes and colons within a match are kept.
"""

import json
import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tailrace_runtime.encoding.json_values import dumps, well_formed
from tailrace_runtime.guards.redactor import Part, PatternRules, Redactor
from tailrace_runtime.matching.program import MAX_HELD
from tailrace_schemas.records.guards import Rule

_OUTSIDE_STRINGS = re.compile(
    r'(?P<separator>[,{}\[\]]+) | (?P<quote>") | (?P<layout>[\s:]+) | (?P<bare>[^\s:,{}\[\]"]+)', re.VERBOSE
)
_IN_STRING = re.compile(
    r"""(?P<quote>")
      | (?P<escape> \\u[dD][89abAB][0-9a-fA-F]{2} \\u[dD][c-fC-F][0-9a-fA-F]{2}
                 | \\u[0-9a-fA-F]{4} | \\["\\/bfnrt] )
      | (?P<text> [^"\\]+ | \\ )""",
    re.VERBOSE,
)
_UNFINISHED_ESCAPE = re.compile(
    r"\\ (?: u[0-9a-fA-F]{0,3} | u[dD][89abAB][0-9a-fA-F]{2} (?: \\ (?:u[0-9a-fA-F]{0,3})? )? )? \Z",
    re.VERBOSE,
)


class _Span(NamedTuple):
    # This is the name of a group in the patterns above. A bare span is a number or a literal such as `true`.
    kind: str
    raw: str


def decoded(raw: str) -> str:
    """Return a part of some JSON with its escapes decoded."""
    return _IN_STRING.sub(lambda found: _unescape(found[0]) if found["escape"] else found[0], raw)


def _unescape(escape: str) -> str:
    return well_formed(json.loads(f'"{escape}"'))


class JsonRedactor:
    def __init__(self, patterns: PatternRules, hits: list[Rule], *, is_whole: bool = False) -> None:
        self._patterns, self._hits, self._is_whole = patterns, hits, is_whole
        self._member = self._new_member()
        self._is_in_string = False
        self._unfinished_escape = ""
        # These spans are what the member's redactor holds, and what it has hidden of an unfinished match.
        self._undecided: deque[_Span] = deque()
        self._hidden: list[_Span] = []
        # A bare value waits for its end, since it needs quotes if any of it is hidden.
        self._bare, self._bare_needs_quotes = "", False
        self._shown: list[str] = []

    @property
    def blocked_by(self) -> Rule | None:
        return self._member.blocked_by

    @property
    def held(self) -> int:
        return len(self._bare) + sum(len(span.raw) for span in self._undecided) + len(self._unfinished_escape)

    def feed(self, new: str, *, is_last: bool = False) -> str:
        text: list[str] = []
        for span in self._spans(self._unfinished_escape + new, is_last):
            if span.kind == "separator":
                self._end_member("".join(text), span.raw)
                text.clear()
            else:
                self._undecided.append(span)
                text.append(_unescape(span.raw) if span.kind == "escape" else span.raw)
        if is_last:
            self._end_member("".join(text), "")
        else:
            self._take(self._member.feed("".join(text)))
        shown, self._shown = "".join(self._shown), []
        return shown

    def finish(self) -> str:
        return self.feed("", is_last=True)

    def _new_member(self) -> Redactor:
        return Redactor(self._patterns, self._hits, is_whole=self._is_whole)

    def _spans(self, text: str, is_last: bool) -> Iterator[_Span]:
        position = 0
        while position < len(text) and (is_last or not _UNFINISHED_ESCAPE.match(text, position)):
            found = (_IN_STRING if self._is_in_string else _OUTSIDE_STRINGS).match(text, position)
            assert found and found.lastgroup
            self._is_in_string ^= found.lastgroup == "quote"
            position = found.end()
            yield _Span(found.lastgroup, found[0])
        self._unfinished_escape = text[position:]

    def _end_member(self, text: str, separator: str) -> None:
        self._take(self._member.feed(text))
        self._take(self._member.finish())
        if not self.blocked_by:
            self._show(_Span("separator", separator))
            self._member = self._new_member()

    def _take(self, parts: str | Iterable[Part]) -> None:
        for part in [parts] if isinstance(parts, str) else parts:
            if isinstance(part, str):
                for span in self._pop(len(part)):
                    self._show(span)
            elif part:
                for span in self._pop(part.length):
                    self._hide(span, dumps(part.replacement).decode()[1:-1])
                while part.is_last and self._hidden:
                    self._show(self._hidden.pop(0))
        if self.blocked_by:
            self._show(_Span("separator", ""))

    def _pop(self, length: int) -> Iterator[_Span]:
        """Yield the undecided spans that make `length` decoded characters."""
        while length:
            kind, raw = self._undecided.popleft()
            if kind != "escape" and len(raw) > length:
                self._undecided.appendleft(_Span(kind, raw[length:]))
                raw = raw[:length]
            length -= 1 if kind == "escape" else len(raw)
            yield _Span(kind, raw)

    def _hide(self, span: _Span, replacement: str) -> None:
        """Replace the match once in each string or bare value that it touches."""
        kind = "replaced bare" if span.kind == "bare" else "replaced"
        if span.kind in ("quote", "layout"):
            self._hidden.append(span)
        elif not (self._hidden and self._hidden[-1].kind == kind):
            self._hidden.append(_Span(kind, replacement))

    def _show(self, span: _Span) -> None:
        is_bare = span.kind in ("bare", "replaced bare")
        if is_bare:
            self._bare += span.raw
            self._bare_needs_quotes |= span.kind != "bare"
        if not is_bare or len(self._bare) > MAX_HELD:
            self._shown.append(f'"{self._bare}"' if self._bare_needs_quotes else self._bare)
            self._bare, self._bare_needs_quotes = "", False
        if not is_bare:
            self._shown.append(span.raw)
