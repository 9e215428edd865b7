"""Runs many programs at once, as a deterministic automaton whose states are made when text first needs them.

A character then costs one lookup in a dict. All streams with the same patterns share the automaton.
"""

from collections.abc import Hashable, Sequence
from operator import attrgetter
from weakref import WeakSet

from tailrace_runtime.matching.pattern import PatternSet
from tailrace_runtime.matching.program import EDGE, Program, Threads, final_matches, held_by, kind_of

# All automata start again once their caches together have taken about this much memory.
MAX_CACHE_BYTES = 128 << 20
_STATE_BYTES, _SEARCH_BYTES, _THREAD_BYTES, _STEP_BYTES, _POINTER_BYTES = 450, 500, 200, 60, 8
_HELD, _MATCHES, _THREADS = attrgetter("held"), attrgetter("matches"), attrgetter("threads")


class Search:
    """The threads of one program."""

    __slots__ = ("held", "index", "matches", "steps", "threads")

    def __init__(self, index: int, threads: Threads) -> None:
        self.index, self.threads = index, threads
        self.held, self.matches = held_by(threads), final_matches(threads)
        self.steps: dict[Hashable, Search] = {}


class State(dict[str, "State"]):
    """The searches that have threads. `state[character]` is the next state."""

    __slots__ = ("automaton", "before", "has_matches", "held", "searches")

    def __init__(self, automaton: "Automaton", searches: tuple[Search, ...], before: str) -> None:
        self.automaton, self.searches, self.before = automaton, searches, before
        self.held: int = max(map(_HELD, searches), default=0)
        self.has_matches = any(map(_MATCHES, searches))

    def __missing__(self, character: str) -> "State":
        state = self[character] = self.automaton.step(self, character)
        return state


class _Budget:
    def __init__(self) -> None:
        self.spent = 0
        self.automata: WeakSet[Automaton] = WeakSet()

    def enforce(self) -> None:
        if self.spent > MAX_CACHE_BYTES:
            self.spent = 0
            for automaton in list(self.automata):
                automaton.forget()


_BUDGET = _Budget()


class Automaton:
    def __init__(self, programs: dict[int, Program]) -> None:
        self._programs = programs
        self._characters = sorted(set[str]().union(*(program.characters for program in programs.values())))
        self._classifier = PatternSet(self._characters)
        self._states: dict[tuple[tuple[Search, ...], str], State] = {}
        self._searches: dict[tuple[int, Threads], Search] = {}
        # The searches that begin with a character, by the kind of the one before it and that character.
        self._beginnings: dict[tuple[str, str], dict[int, Search]] = {}
        # Characters that no pattern tells apart share their steps, under the first of them that was seen.
        self._representatives: dict[str, tuple[str, frozenset[str]]] = {}
        self._classes: dict[tuple[str, frozenset[str]], tuple[str, frozenset[str]]] = {}
        _BUDGET.automata.add(self)

    def start(self) -> State:
        return self._state([], EDGE)

    def without_matches(self, state: State) -> State:
        searches = [self._search(one.index, one.threads[len(one.matches) :]) for one in state.searches]
        return self._state(searches, state.before)

    def step(self, state: State, character: str) -> State:
        _BUDGET.enforce()
        _BUDGET.spent += _STEP_BYTES
        representative, accepting = self._representatives.get(character) or self._classify(character)
        if representative != character:
            return state[representative]
        key = state.before, character
        if (beginning := self._beginnings.get(key)) is None:
            searches = [self._next(self._search(index, ()), *key, accepting) for index in self._programs]
            beginning = self._beginnings[key] = {one.index: one for one in searches if one.threads}
        following = beginning.copy()
        for search in state.searches:
            following[search.index] = search.steps.get(key) or self._next(search, *key, accepting)
        return self._state([following[index] for index in sorted(following)], kind_of(character))

    def _next(self, search: Search, before: str, character: str, accepting: frozenset[str]) -> Search:
        program, kind = self._programs[search.index], kind_of(character)
        # One program tells far fewer characters apart than all do.
        alike = before, kind, accepting & program.characters
        if (following := search.steps.get(alike)) is None:
            following = search.steps[alike] = self._search(search.index, program.step(search.threads, *alike))
            _BUDGET.spent += _SEARCH_BYTES
        if search.threads:
            search.steps[before, character] = following
            _BUDGET.spent += 2 * _STEP_BYTES
        return following

    def _classify(self, character: str) -> tuple[str, frozenset[str]]:
        accepting = frozenset(self._characters[index] for index in self._classifier.matching(character))
        found = self._classes.setdefault((kind_of(character), accepting), (character, accepting))
        self._representatives[character] = found
        _BUDGET.spent += 2 * _STEP_BYTES
        return found

    def _search(self, index: int, threads: Threads) -> Search:
        if (search := self._searches.get((index, threads))) is None:
            search = self._searches[index, threads] = Search(index, threads)
            _BUDGET.spent += _SEARCH_BYTES + _THREAD_BYTES * len(threads)
        return search

    def _state(self, searches: Sequence[Search], before: str) -> State:
        key = tuple(filter(_THREADS, searches)), before
        if (state := self._states.get(key)) is None:
            state = self._states[key] = State(self, *key)
            _BUDGET.spent += _STATE_BYTES + _POINTER_BYTES * len(searches)
        return state

    def forget(self) -> None:
        """Empty the cache. The steps go too, or one stream's state would keep all others alive."""
        states, searches = list(self._states.values()), list(self._searches.values())
        self._states, self._searches, self._beginnings, self._representatives = {}, {}, {}, {}
        for state in states:
            state.clear()
        for search in searches:
            search.steps.clear()
