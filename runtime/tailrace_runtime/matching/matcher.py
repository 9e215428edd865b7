"""Searches for a list of patterns, in a stream or in a whole text."""

from collections.abc import Sequence
from functools import cached_property
from itertools import islice, repeat

import re2

from tailrace_runtime.matching.automaton import Automaton, State
from tailrace_runtime.matching.pattern import Match, Pattern, PatternSet
from tailrace_runtime.matching.program import EDGE, OVERFLOWED, Program

# Matches stay in the automaton's state until they are collected, so long text is read in slices of this size.
SLICE = 32
# RE2 may read the rest of a text again for each match. Beyond this many, the automaton keeps the time linear.
MAX_RE2_MATCHES = 256


class Matcher:
    def __init__(self, patterns: Sequence[Pattern]) -> None:
        self.patterns = patterns
        # An automaton needs a state for each combination of its patterns' states. So patterns that are often
        # under way are kept apart from the many that wait for a rare keyword.
        groups: list[dict[int, Program]] = [{}, {}, {}]
        for index, pattern in enumerate(patterns):
            groups[2 if pattern.is_generic else 1 if pattern.keywords else 0][index] = pattern.program
        self.automata = [Automaton(programs) for programs in groups]

    @cached_property
    def _candidates(self) -> PatternSet:
        return PatternSet(
            f"(?i){'|'.join(map(re2.escape, one.keywords))}" if one.keywords else one.source
            for one in self.patterns
        )

    def find(self, text: str) -> list[Match]:
        """Return the matches in a whole text, unchecked and in no order."""
        matches: list[Match] = []
        for index in self._candidates.matching(text):
            found = list(islice(self.patterns[index].find(text, index), MAX_RE2_MATCHES))
            if len(found) == MAX_RE2_MATCHES:
                search = StreamSearch(self)
                search.feed(text, len(text))
                search.finish(text, len(text))
                return search.matches
            matches += found
        return matches


class StreamSearch:
    """One text's search. Final matches are added to `matches`, unchecked, for the caller to remove."""

    __slots__ = ("_states", "matches")

    def __init__(self, matcher: Matcher) -> None:
        self._states = tuple(automaton.start() for automaton in matcher.automata)
        self.matches: list[Match] = []

    def feed(self, new: str, end: int) -> int:
        """Read text that ends at the position `end`. Return how many of the last characters must wait."""
        if len(new) > SLICE:
            for start in range(0, len(new), SLICE):
                held = self.feed(new[start : start + SLICE], min(end - len(new) + start + SLICE, end))
            return held
        # This runs for every token, and three variables are quicker than a loop over the states.
        first, second, third = self._states
        for character in new:
            first, second, third = first[character], second[character], third[character]
        if first.has_matches or second.has_matches or third.has_matches:
            first, second, third = map(self._collect, (first, second, third), repeat(end))
        self._states = first, second, third
        held = first.held if first.held > second.held else second.held
        return held if held > third.held else third.held

    def finish(self, text: str, end: int) -> None:
        for state in self._states:
            self._collect(state[EDGE], end + 1)

    def _collect(self, state: State, end: int) -> State:
        for search in state.searches:
            for kind, distances in search.matches:
                start, stop, match_end = (end - distance for distance in distances)
                self.matches.append(Match(start, stop, match_end, search.index, kind == OVERFLOWED))
        return state.automaton.without_matches(state) if state.has_matches else state


class WholeSearch:
    """The same for a text that can wait until its end, which RE2 searches many times faster."""

    def __init__(self, matcher: Matcher) -> None:
        self._matcher = matcher
        self.matches: list[Match] = []

    def feed(self, new: str, end: int) -> int:
        return end

    def finish(self, text: str, end: int) -> None:
        self.matches += self._matcher.find(text)
