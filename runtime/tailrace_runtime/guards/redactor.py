"""Decides which parts of one text are shown, and holds back what may still become part of a match."""

import heapq
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from tailrace_runtime.matching.matcher import Matcher, StreamSearch, WholeSearch
from tailrace_runtime.matching.pattern import CONTEXT, Match
from tailrace_schemas.records.guards import Rule


class PatternRules(NamedTuple):
    matcher: Matcher
    # This has the rule of each of the matcher's patterns.
    rules: list[Rule]


class Hidden(NamedTuple):
    """Some of a match. Its replacement is due only with its last part, since a block may yet overlap it."""

    length: int
    replacement: str
    is_last: bool


# None stands where `mark` was called.
Part: TypeAlias = str | Hidden | None


def joined(parts: str | Iterable[Part]) -> str:
    if isinstance(parts, str):
        return parts
    return "".join(one if isinstance(one, str) else one.replacement * one.is_last for one in parts if one)


class Redactor:
    """Overlapping matches merge, and get the replacement of the first. Positions count from the start."""

    __slots__ = (
        *("_base", "_counted", "_decided", "_hidden_end", "_hiding", "_hits", "_marks", "_matches"),
        *("_patterns", "_search", "_text", "blocked_by"),
    )

    def __init__(self, patterns: PatternRules, hits: list[Rule], *, is_whole: bool = False) -> None:
        """Rules that match are added to `hits`. With `is_whole`, nothing is decided before `finish`."""
        self._patterns, self._hits = patterns, hits
        self._search = WholeSearch(patterns.matcher) if is_whole else StreamSearch(patterns.matcher)
        self.blocked_by: Rule | None = None
        # The text is kept from `_base` on, which lies a little before `_decided`, for the patterns' checks.
        self._text, self._base, self._decided = "", 0, 0
        # This heap has the start, the negated end and the pattern of each match that awaits its turn.
        self._matches: list[tuple[int, int, int]] = []
        self._hiding: Rule | None = None
        self._hidden_end = 0
        self._counted: set[str] = set()
        self._marks: deque[int] = deque()

    @property
    def held(self) -> int:
        return self._base + len(self._text) - self._decided

    def feed(self, new: str) -> str | list[Part]:
        """Return just the text to show if there is nothing else. This runs for every token."""
        base, start, search = self._base, self._decided, self._search
        if start - base > 2 * CONTEXT:
            self._text, base = self._text[start - CONTEXT - base :], start - CONTEXT
            self._base = base
        text = self._text = self._text + new
        end = base + len(text)
        end -= search.feed(new, end)
        if search.matches or self._matches or self._hiding or self._marks or self.blocked_by:
            return self._decide(end)
        self._decided = end
        return text[start - base : end - base]

    def mark(self) -> None:
        """Have None appear among the parts once all the text so far is decided."""
        self._marks.append(self._base + len(self._text))

    def finish(self) -> list[Part]:
        end = self._base + len(self._text)
        self._search.finish(self._text, end)
        return self._decide(end)

    def _decide(self, end: int) -> list[Part]:
        """Return the parts up to `end`, before which no further match can begin."""
        self._confirm_matches()
        parts: list[Part] = []
        while not self.blocked_by:
            start = min(self._matches[0][0], end) if self._matches else end
            if self._hiding and start >= self._hidden_end:
                parts.append(self._hide(self._hiding, self._hidden_end))
                self._hiding = None
            if not self._hiding:
                parts += self._show(start)
            if start == end:
                return [*parts, self._hide(self._hiding, end)] if self._hiding else parts
            _, negated_end, pattern = heapq.heappop(self._matches)
            self._begin_or_merge(self._patterns.rules[pattern], -negated_end)
        return parts

    def _confirm_matches(self) -> None:
        base = self._base
        for start, end, match_end, pattern, is_overflow in self._search.matches:
            in_text = Match(start - base, end - base, match_end - base, pattern, is_overflow)
            if self._patterns.matcher.patterns[pattern].confirms(self._text, in_text):
                heapq.heappush(self._matches, (start, -end, pattern))
        self._search.matches.clear()

    def _begin_or_merge(self, rule: Rule, end: int) -> None:
        if not self._hiding:
            self._hiding, self._counted = rule, set()
        self._hidden_end = max(self._hidden_end, end)
        if rule.action == "block":
            self.blocked_by = rule
        elif rule.name not in self._counted:
            self._counted.add(rule.name)
            self._hits.append(rule)

    def _show(self, end: int) -> list[Part]:
        parts: list[Part] = []
        while self._marks and self._marks[0] <= end:
            parts += self._take(max(self._marks.popleft(), self._decided)), None
        return [*parts, self._take(end)]

    def _hide(self, rule: Rule, end: int) -> Hidden:
        return Hidden(len(self._take(end)), rule.replacement, end == self._hidden_end)

    def _take(self, end: int) -> str:
        start, self._decided = self._decided, end
        return self._text[start - self._base : end - self._base]
