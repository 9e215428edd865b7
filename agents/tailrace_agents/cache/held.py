"""The prefixes that a back end's cache holds."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence

from tailrace_runtime.models.prefixes import BLOCK_TOKENS, held_tokens


class HeldPrefixes:
    """Counts references to prefix hashes. A hash is held until it is removed as often as it was added."""

    def __init__(self) -> None:
        self.counts: Counter[int] = Counter()
        self.on_change: Callable[[], None] = lambda: None
        self._changed: set[int] = set()

    def add(self, hashes: Iterable[int]) -> None:
        for one in hashes:
            self.counts[one] += 1
            if self.counts[one] == 1:
                self._flip(one)

    def remove(self, hashes: Iterable[int]) -> None:
        for one in hashes:
            self.counts[one] -= 1
            if not self.counts[one]:
                del self.counts[one]
                self._flip(one)

    def take_changes(self) -> tuple[set[int], set[int]]:
        """Return the hashes that were added since the last call, and those that were removed."""
        changed, self._changed = self._changed, set()
        added = {one for one in changed if one in self.counts}
        return added, changed - added

    def _flip(self, one: int) -> None:
        self._changed ^= {one}
        self.on_change()


class RecentPrompts:
    """An LRU cache of prompt prefixes, for a back end that does not report on a real cache."""

    def __init__(self, tokens: int) -> None:
        self.held = HeldPrefixes()
        self._most_blocks = tokens // BLOCK_TOKENS
        self._by_age: OrderedDict[int, None] = OrderedDict()

    def cached_tokens(self, hashes: Sequence[int]) -> int:
        return held_tokens(hashes, self._by_age)

    def use(self, hashes: Sequence[int]) -> None:
        self.held.add({one for one in hashes if one not in self._by_age})
        # Going backwards makes a prompt's end be evicted before its start.
        for one in reversed(hashes):
            self._by_age[one] = None
            self._by_age.move_to_end(one)
        excess = len(self._by_age) - self._most_blocks
        self.held.remove([self._by_age.popitem(last=False)[0] for _ in range(excess)])
