"""Lets concurrent callers share one round trip."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class SharedCall(Generic[T]):
    """Gives each caller the result of a call that began after the caller arrived, so no result is stale.

    One call runs at a time, and callers that arrive meanwhile share the next. A call outlives its callers.
    """

    def __init__(self, call: Callable[[], Coroutine[Any, Any, T]]) -> None:
        self._call = call
        self._running: asyncio.Task[T] | None = None
        self._next: asyncio.Task[T] | None = None

    async def __call__(self) -> T:
        if self._next is None:
            self._next = asyncio.create_task(self._run())
            # Retrieve the error, or asyncio would log it when all callers have been cancelled.
            self._next.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(self._next)

    def cancel(self) -> None:
        for task in (self._running, self._next):
            if task:
                task.cancel()

    async def _run(self) -> T:
        if self._running and not self._running.done():
            await asyncio.wait([self._running])
        self._running, self._next = self._next, None
        return await self._call()
