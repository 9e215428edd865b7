"""Finds the stream that crashes engines, among all the streams that were on the crashed engine.

Streams on their last attempt begin one at a time, while nothing else starts. An entry is written before each
begins, and another when it has passed the point of its last crash. If the engine dies in between, the
pipeline gives up on that stream alone.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable

from tailrace_agents.backends.base import RunningChoice
from tailrace_agents.scheduling.runner import ChoiceRunner
from tailrace_agents.transport.reporter import LaneReporter, entry
from tailrace_schemas.records.requests import Retry

POLL_S = 0.005
# A crash loses about this many seconds of tokens, so a fast engine must run for at least this long.
SHORTEST_S = 0.05


class Isolation:
    def __init__(self, runner: ChoiceRunner, reporter: LaneReporter) -> None:
        self._runner, self._reporter = runner, reporter
        self._turn = asyncio.Lock()

    async def run(
        self, retry: Retry, lane: int, prepare: Callable[[], Awaitable[list[RunningChoice]]]
    ) -> None:
        """Run an attempt in isolation. `prepare` returns its choices, and may itself cause the crash."""
        with self._runner.holding_starts():
            async with self._turn:
                # Wait, so that this stream is not blamed for a crash by another that has only just started.
                await _until(lambda: _have_advanced(self._runner.in_backend, 1))
                await self._write_phase(retry, lane, "began")
                if generations := await prepare():
                    await self._runner.begin_at_once(generations, lane)
                    await self._watch(retry)
                if not self._runner.is_leaving:
                    await self._write_phase(retry, lane, "passed")

    async def _watch(self, retry: Retry) -> None:
        runner, loop = self._runner, asyncio.get_running_loop()
        long_enough_at = loop.time() + SHORTEST_S

        def choices() -> list[RunningChoice]:
            return [one for one in self._reporter.by_stream.get(retry.id, ()) if one.attempt == retry.attempt]

        def has_passed() -> bool:
            # While the engine has no other work, the isolation costs nothing and goes on.
            blocks_others = runner.holds > 1 or len(self._reporter.running) > len(choices())
            is_far_enough = loop.time() >= long_enough_at and _have_advanced(choices(), retry.isolated_tokens)
            return blocks_others and is_far_enough

        await _until(lambda: not choices() or has_passed())
        if runner.holds > 1:
            # This stream may still crash the engine, and the next isolated stream would be blamed.
            runner.pause(choices())

    async def _write_phase(self, retry: Retry, lane: int, phase: str) -> None:
        await self._reporter.write_now(lane, entry("isolation", retry.id, retry.attempt, phase=phase))


def _have_advanced(generations: Iterable[RunningChoice], tokens: int) -> bool:
    return all(one.position - len(one.generated) >= tokens for one in generations)


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():
        await asyncio.sleep(POLL_S)
