"""Lets callers that come together share one round trip."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class SharedCall(Generic[T]):
    """Each caller gets the answer of a call that began after it came, so no answer is stale.

    One call runs at a time, and all who come meanwhile share the next. It goes on if its callers leave.
    """

    def __init__(self, call: Callable[[], Coroutine[Any, Any, T]]) -> None:
        self._call = call
        self._running: asyncio.Task[T] | None = None
        self._next: asyncio.Task[T] | None = None

    async def __call__(self) -> T:
        if self._next is None:
            self._next = asyncio.create_task(self._run())
            # Or asyncio would report the error of a call whose callers have all left.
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
