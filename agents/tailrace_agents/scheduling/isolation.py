"""Finds the stream that crashes engines, among all the streams that were on the crashed engine.

Streams on their last attempt begin one at a time, while nothing else starts. An entry is written before each
begins, and another when it has passed the point of its last crash. If the engine dies in between, the
pipeline gives up on that stream alone.

Hundreds of streams would hold the engine up for minutes that way, so they begin in groups. If the engine
dies under a group, its streams are then tried one at a time.
"""

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass

from tailrace_agents.backends.base import RunningChoice
from tailrace_agents.scheduling.runner import ChoiceRunner
from tailrace_agents.transport.reporter import LaneReporter, entry
from tailrace_schemas.records.requests import Retry

POLL_S = 0.02
# A crash loses about this many seconds of tokens, so a fast engine must run for at least this long.
SHORTEST_S = 0.05
# Up to this many waiting streams are tried one at a time. A group would cost the engine one more crash.
MOST_WITHOUT_GROUPS = 16


@dataclass(eq=False)
class _Attempt:
    retry: Retry
    lane: int
    # This returns the attempt's choices, and may itself cause the crash.
    prepare: Callable[[], Awaitable[list[RunningChoice]]]
    trial: asyncio.Task[None] | None = None


class Isolation:
    def __init__(self, runner: ChoiceRunner, reporter: LaneReporter) -> None:
        self._runner, self._reporter = runner, reporter
        self._lock = asyncio.Lock()
        self._waiting: deque[_Attempt] = deque()
        # This is the most that have waited at once, since none did.
        self._peak = 0

    async def run(
        self, retry: Retry, lane: int, prepare: Callable[[], Awaitable[list[RunningChoice]]]
    ) -> None:
        with self._runner.holding_starts():
            self._peak = max(self._peak, len(self._waiting) + 1) if self._waiting else 1
            self._waiting.append(attempt := _Attempt(retry, lane, prepare))
            async with self._lock:
                if attempt.trial is None:
                    await self._try_next_group()
        assert attempt.trial is not None
        attempt.trial.result()

    async def _try_next_group(self) -> None:
        # Wait, so that these are not blamed for a crash by another stream that has only just started.
        await _until(lambda: _have_advanced(self._runner.in_backend, 1))
        size = math.isqrt(self._peak) if self._peak > MOST_WITHOUT_GROUPS else 1
        group = [self._waiting.popleft()]
        while self._waiting and len(group) < size:
            if group[0].retry.isolate_alone or self._waiting[0].retry.isolate_alone:
                break
            group.append(self._waiting.popleft())
        for attempt in group:
            attempt.trial = asyncio.create_task(self._try(attempt, is_alone=len(group) == 1))
        await asyncio.gather(*(one.trial for one in group if one.trial), return_exceptions=True)

    async def _try(self, attempt: _Attempt, *, is_alone: bool) -> None:
        await self._write_phase(attempt, "began" if is_alone else "began_in_group")
        if generations := await attempt.prepare():
            await self._runner.begin_at_once(generations, attempt.lane)
            await self._watch(attempt.retry)
        if not self._runner.is_leaving:
            await self._write_phase(attempt, "passed")

    async def _watch(self, retry: Retry) -> None:
        loop = asyncio.get_running_loop()
        long_enough_at = loop.time() + SHORTEST_S

        def choices() -> list[RunningChoice]:
            return [one for one in self._reporter.by_stream.get(retry.id, ()) if one.attempt == retry.attempt]

        def has_passed() -> bool:
            # While the engine has no other work, the isolation costs nothing and goes on.
            blocks_others = bool(self._waiting) or len(self._reporter.running) > len(choices())
            is_far_enough = loop.time() >= long_enough_at and _have_advanced(choices(), retry.isolated_tokens)
            return blocks_others and is_far_enough

        await _until(lambda: not choices() or has_passed())
        if self._waiting:
            # This stream may still crash the engine, and the next isolated stream would be blamed.
            self._runner.pause(choices())

    async def _write_phase(self, attempt: _Attempt, phase: str) -> None:
        fields = entry("isolation", attempt.retry.id, attempt.retry.attempt, phase=phase)
        await self._reporter.write_now(attempt.lane, fields)


def _have_advanced(generations: Iterable[RunningChoice], tokens: int) -> bool:
    return all(one.position - len(one.generated) >= tokens for one in generations)


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():
        await asyncio.sleep(POLL_S)
