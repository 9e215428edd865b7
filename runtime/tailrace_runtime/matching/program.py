"""Runs one pattern over a text, a character at a time, and finds the same matches as RE2's `finditer`.

This is a Pike VM: every way in which a match could go on is a thread, and the threads are in order of
preference. A thread that matches ends all less preferred ones, and the search for the next match begins
behind it at once. The match stays in the list, and is final when no thread is left before it. So no character
is read twice.

Positions count back from the end of the text so far. The threads thus do not depend on where in a text they
are, and `automaton.py` can cache each step.
"""

import string
from collections.abc import Callable, Container
from itertools import takewhile
from typing import Any, NamedTuple, TypeAlias

from tailrace_runtime.matching import syntax

# A candidate that is longer than this counts as a match.
MAX_HELD = 4096
# The text has no character here. This stands before its first character, and is fed after its last.
EDGE = ""

_CHARACTER, _SPLIT, _ASSERT, _SAVE, _MATCH = range(5)
# In place of a thread's instruction, these mark a match, and text that counts as one for being too long.
MATCHED, OVERFLOWED = -1, -2
_UNSET = -1
_KINDS = {EDGE: EDGE, "\n": "\n"} | dict.fromkeys(string.ascii_letters + string.digits + "_", "w")
_ASSERTIONS: dict[str, Callable[[str, str], bool]] = {
    r"\A": lambda before, _: before == EDGE,
    r"\z": lambda _, after: after == EDGE,
    "^": lambda before, _: before in (EDGE, "\n"),
    "$": lambda _, after: after in (EDGE, "\n"),
    r"\b": lambda before, after: (before == "w") != (after == "w"),
    r"\B": lambda before, after: (before == "w") == (after == "w"),
}


class Thread(NamedTuple):
    instruction: int
    # A running thread has the start and end of each group that may be hidden, or nothing once it is too long.
    # A match has the start and end of what is hidden, and its own end.
    positions: tuple[int, ...]


Threads: TypeAlias = tuple[Thread, ...]


def kind_of(character: str) -> str:
    """Return all that assertions need to know of a character."""
    return _KINDS.get(character, " ")


def final_matches(threads: Threads) -> Threads:
    return tuple(takewhile(lambda thread: thread.instruction < 0, threads))


def held_by(threads: Threads) -> int:
    """Return how many of the last characters may yet be hidden."""
    return max([0, *(max(thread.positions, default=1) for thread in threads)])


class Program:
    def __init__(self, tree: syntax.Node, groups: list[int]) -> None:
        """Of the numbered `groups`, the first that is not empty is hidden. Group 0 is the whole match."""
        self._groups = groups
        self.characters: set[str] = set()
        # An instruction is an operation, its argument, and the next instruction.
        self._code: list[tuple[int, Any, int]] = [(_MATCH, None, 0)]
        self._start = Thread(self._compile(syntax.Group(tree, 0), 0), (_UNSET,) * 2 * len(groups))

    def step(self, threads: Threads, before: str, after: str, accepting: Container[str]) -> Threads:
        """Read a character of the kind `after`. `accepting` has those of `characters` that it matches."""
        step = _Step(self._code, before, after, accepting)
        for thread in threads:
            if thread.instruction < 0:
                step.threads.append(Thread(thread.instruction, _one_later(thread.positions)))
            elif step.follow(thread):
                break
        step.follow(self._start)
        return _bounded(step.threads)

    def _add(self, operation: int, argument: Any, following: int) -> int:
        self._code.append((operation, argument, following))
        return len(self._code) - 1

    def _compile(self, node: syntax.Node, following: int) -> int:
        """Return the first of the node's instructions, which lead to `following`."""
        match node:
            case syntax.Character(pattern):
                self.characters.add(pattern)
                return self._add(_CHARACTER, pattern, following)
            case syntax.Assertion(kind):
                return self._add(_ASSERT, _ASSERTIONS[kind], following)
            case syntax.Sequence(items):
                for item in reversed(items):
                    following = self._compile(item, following)
                return following
            case syntax.Alternatives(items):
                *preferred, start = (self._compile(item, following) for item in items)
                for branch in reversed(preferred):
                    start = self._add(_SPLIT, branch, start)
                return start
            case syntax.Group(item, number) if number in self._groups:
                slot = 2 * self._groups.index(number)
                return self._add(_SAVE, slot, self._compile(item, self._add(_SAVE, slot + 1, following)))
            case syntax.Group(item):
                return self._compile(item, following)
        return self._compile_repeat(node, following)

    def _compile_repeat(self, node: syntax.Repeat, following: int) -> int:
        def choice(again: int) -> tuple[int, int, int]:
            return (_SPLIT, following, again) if node.is_lazy else (_SPLIT, again, following)

        start, copies = following, node.least
        if node.most is None:
            if syntax.prefers_empty(node.item):
                # What RE2 matches then depends on how it has rewritten the pattern.
                raise ValueError("it repeats a part that prefers to match nothing, as in (|a)* or (a*?)+")
            loop = self._add(_SPLIT, 0, 0)
            start = self._compile(node.item, loop)
            self._code[loop] = choice(start)
            if copies:
                copies -= 1
            else:
                # As in RE2, `x*` is `(x+)?` if `x` may be empty.
                start = self._add(*choice(start)) if syntax.may_be_empty(node.item) else loop
        else:
            for _ in range(node.most - node.least):
                start = self._add(*choice(self._compile(node.item, start)))
        for _ in range(copies):
            start = self._compile(node.item, start)
        return start


class _Step:
    def __init__(
        self, code: list[tuple[int, Any, int]], before: str, after: str, accepting: Container[str]
    ) -> None:
        self._code, self._before, self._after, self._accepting = code, before, after, accepting
        self._visited: set[int] = set()
        self._reached: set[int] = set()
        self.threads: list[Thread] = []

    def follow(self, thread: Thread) -> bool:
        """Add the threads that this one becomes, and return whether one of them has matched."""
        stack: list[tuple[int, tuple[int, ...]]] = [thread]
        while stack:
            instruction, positions = stack.pop()
            if instruction in self._visited:
                continue
            self._visited.add(instruction)
            operation, argument, following = self._code[instruction]
            if operation == _CHARACTER:
                if argument in self._accepting and following not in self._reached:
                    self._reached.add(following)
                    self.threads.append(Thread(following, _one_later(positions)))
            elif operation == _SPLIT:
                stack += (following, positions), (argument, positions)
            elif operation == _ASSERT:
                if argument(self._before, self._after):
                    stack.append((following, positions))
            elif operation == _SAVE:
                stack.append(
                    (following, positions and (*positions[:argument], 0, *positions[argument + 1 :]))
                )
            else:
                self._add_match(positions)
                return True
        return False

    def _add_match(self, positions: tuple[int, ...]) -> None:
        # The next search must also try the branches that this match has cut off.
        self._visited.clear()
        for start, end in zip(positions[::2], positions[1::2], strict=True):
            if start > end:
                self.threads.append(Thread(MATCHED, _one_later((start, end, 0))))
                return


def _one_later(positions: tuple[int, ...]) -> tuple[int, ...]:
    return tuple([position if position == _UNSET else position + 1 for position in positions])


def _bounded(threads: list[Thread]) -> Threads:
    """Make final what has waited too long. Text is hidden for as long as such a thread goes on."""
    final, rest = [], []
    is_overflowing = False
    for thread in threads:
        oldest = max(thread.positions, default=None)
        if oldest is not None and oldest <= MAX_HELD:
            # A later match lies within the text that is being hidden anyway.
            if thread.instruction >= 0 or not is_overflowing:
                rest.append(thread)
        elif thread.instruction < 0:
            final.append(thread)
        else:
            # Each new character is hidden together with the one before it, so that all merge into one match.
            final.append(Thread(OVERFLOWED, (oldest or 2, 0, 0)))
            rest.append(Thread(thread.instruction, ()))
            is_overflowing = True
    return (*dict.fromkeys(final), *rest)
