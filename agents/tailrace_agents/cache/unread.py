"""The prompts that an engine has accepted but not yet prefilled."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from tailrace_agents.backends.base import RunningChoice
from tailrace_agents.cache.held import HeldPrefixes
from tailrace_runtime.models.prefixes import held_tokens


class _Prompt(NamedTuple):
    new_tokens: int
    hashes: list[int]


class PendingPrefills:
    """Counts each waiting prompt as cached already, since any later prompt will find it in the cache.

    Queued work is left out: it yields, so nothing waits for it, and its prefill may be a long way off.
    """

    def __init__(self) -> None:
        # The back end's cached prefixes, if it has a cache.
        self.held: HeldPrefixes | None = None
        self.tokens = 0
        self.on_change: Callable[[], None] = lambda: None
        self._prompts: dict[RunningChoice, _Prompt] = {}

    def add(self, generations: Iterable[RunningChoice]) -> None:
        for generation in generations:
            if generation.scheduling_class.is_queued or generation.choice % generation.job.n:
                continue
            hashes, new_tokens = [], len(generation.prompt)
            if self.held:
                hashes = generation.prompt_prefixes()
                new_tokens -= held_tokens(hashes, self.held.counts)
                self.held.add(hashes)
            self._prompts[generation] = _Prompt(new_tokens, hashes)
            self.tokens += new_tokens
        self.on_change()

    def discard(self, generation: RunningChoice) -> None:
        """Stop counting the choice's prompt. Call this at the choice's first token or at its end."""
        if prompt := self._prompts.pop(generation, None):
            if self.held:
                self.held.remove(prompt.hashes)
            self.tokens -= prompt.new_tokens
            self.on_change()
