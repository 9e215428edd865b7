"""Simulates prefill for the script engine: one prompt at a time, at a set rate, with a prefix cache."""

import asyncio
import contextlib
from collections.abc import Callable

from tailrace_agents.backends.base import Reporter, RunningChoice
from tailrace_agents.cache.held import RecentPrompts
from tailrace_runtime.service.settings import EngineSettings

# The reader reports progress and checks for an abort at least this often.
LONGEST_SLEEP_S = 0.25


class PrefillSimulator:
    def __init__(self, settings: EngineSettings, reporter: Reporter) -> None:
        self.cache = RecentPrompts(settings.script_cache_tokens) if settings.script_cache_tokens else None
        self._rate, self._reporter = settings.script_prefill_rate, reporter
        self._chunk = settings.script_prefill_chunk
        # With chunks, reading and stepping take turns at this lock, as they do on a GPU.
        self.model_lock = asyncio.Lock()
        # The waiting choices in arrival order, each with the callback for the end of its prefill.
        self._waiting: dict[RunningChoice, Callable[[], None]] = {}
        self._task: asyncio.Task[None] | None = None

    @property
    def takes_time(self) -> bool:
        return self._rate is not None

    def look_up(self, generation: RunningChoice) -> int:
        """Return the number of tokens left to prefill. A prompt's choices share the first one's prefill."""
        if generation.choice % generation.job.n and not generation.generated:
            return 0
        cached = 0
        if self.cache:
            hashes = generation.prompt_prefixes()
            cached = self.cache.cached_tokens(hashes)
            self.cache.use(hashes)
            self._reporter.cached(generation, cached)
        return len(generation.prompt) + len(generation.generated) - cached

    def enqueue(self, generation: RunningChoice, when_read: Callable[[], None]) -> None:
        if generation.hand_over or not self.takes_time:
            self.look_up(generation)
            when_read()
            return
        self._waiting[generation] = when_read
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._read_all())

    def abort(self, generation: RunningChoice) -> None:
        self._waiting.pop(generation, None)

    def stop(self) -> None:
        self._waiting.clear()

    async def _read_all(self) -> None:
        assert self._rate
        loop = asyncio.get_running_loop()
        due = loop.time()
        while self._waiting:
            generation = next(iter(self._waiting))
            left = self.look_up(generation)
            while left and generation in self._waiting:
                tokens = min(left, self._chunk or left)
                left, due = left - tokens, due + tokens / self._rate
                async with self.model_lock if self._chunk else contextlib.nullcontext():
                    while generation in self._waiting and (seconds := due - loop.time()) > 0:
                        await asyncio.sleep(min(seconds, LONGEST_SLEEP_S))
                        self._reporter.progress()
            if when_read := self._waiting.pop(generation, None):
                when_read()
            else:
                due = loop.time()
