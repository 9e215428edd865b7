"""A pattern, and the part of its matches that is hidden."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import re2

from tailrace_runtime.matching import syntax
from tailrace_runtime.matching.program import Program

# A check sees this many characters before what would be hidden.
CONTEXT = 256
# A check gets the text before, the text to hide, and the rest of the match. It returns whether to hide it.
Check: TypeAlias = Callable[[str, str, str], bool]

_QUIET = re2.Options()
_QUIET.log_errors = False
_LARGE = re2.Options()
_LARGE.log_errors, _LARGE.max_mem = False, 64 << 20


class Match(NamedTuple):
    # These two bound what is hidden.
    start: int
    end: int
    match_end: int
    # The pattern's index in its matcher.
    pattern: int
    is_overflow: bool = False


def parse_checked(source: str) -> syntax.Node:
    """Raise `ValueError` with RE2's reason if it refuses the pattern."""
    try:
        re2.compile(source, _QUIET)
    except re2.error as error:
        raise ValueError(error.args[0].decode(errors="replace")) from None
    if syntax.may_be_empty(tree := syntax.parse(source)):
        raise ValueError("it matches the empty text")
    return tree


class Pattern:
    def __init__(
        self, source: str, group: int | None = 0, check: Check | None = None, keywords: Sequence[str] = ()
    ) -> None:
        """Raise `ValueError` for a bad pattern.

        With `group` None, the first group that is not empty is hidden, or else the whole match. A text
        without any of the `keywords` need not be searched.
        """
        tree, self._regex = parse_checked(source), re2.compile(source, _QUIET)
        if group is None:
            self._groups = list(range(1, self._regex.groups + 1))
            self._groups += [] if syntax.always_captures(tree) else [0]
        elif 0 <= group <= self._regex.groups:
            self._groups = [group]
        else:
            raise ValueError(f"it has no group {group}")
        self.program = Program(tree, self._groups)
        self.source, self.check, self.keywords = source, check, keywords
        # Such a pattern begins with common words, or goes on for long after its keyword.
        self.is_generic = bool(keywords) and (len(keywords) > 3 or syntax.longest_context(tree) > CONTEXT)

    def find(self, text: str, index: int) -> Iterator[Match]:
        for found in self._regex.finditer(text):
            spans = (span for span in map(found.span, self._groups) if span[0] < span[1])
            start, end = next(spans, (0, 0))
            yield Match(start, end, found.end(), index)

    def confirms(self, text: str, match: Match) -> bool:
        start, end = match.start, match.end
        if self.check is None or match.is_overflow:
            return start < end
        before = text[max(start - CONTEXT, 0) : start]
        return start < end and self.check(before, text[start:end], text[end : match.match_end])


class PatternSet:
    """Tells which of many patterns match a text, in one pass of RE2."""

    def __init__(self, sources: Iterable[str]) -> None:
        self._set: Any = re2.Set.SearchSet(_LARGE)
        for source in sources:
            self._set.Add(source)
        try:
            self._set.Compile()
        except re2.error:
            raise ValueError("together, the patterns are too large") from None

    def matching(self, text: str) -> list[int]:
        return self._set.Match(text.encode(errors="replace")) or []
