"""One source's waiting requests. Each model has its own queue, so a model without engines blocks no other."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeAlias, TypeVar

from tailrace_gateway.dispatch.limiter import DispatchLimiter, Permit

T = TypeVar("T")
Handle: TypeAlias = Callable[[T, Permit], Coroutine[Any, Any, None]]


class Backlog(Generic[T]):
    def __init__(self, limiter: DispatchLimiter, key_name: str | None, handle: Handle[T]) -> None:
        self._limiter, self.key_name, self._handle = limiter, key_name, handle
        self.tasks = asyncio.TaskGroup()
        self._waiting: dict[str, deque[T]] = {}
        # The number of waiting and running requests, by model.
        self.unfinished: Counter[str] = Counter()

    def add(self, model: str, item: T) -> None:
        self.unfinished[model] += 1
        if model not in self._waiting:
            self._waiting[model] = deque()
            self.tasks.create_task(self._start_waiting(model))
        self._waiting[model].append(item)

    def add_now(self, model: str, item: T) -> None:
        """Start an item that may need no engine at once. Its handler gets a permit that is not taken yet."""
        self.unfinished[model] += 1
        self._begin(model, item, Permit(self._limiter, self.key_name, model))

    def discard(self, model: str, item: T) -> bool:
        """Remove an item if it is still waiting, and return whether it was."""
        if item not in self._waiting.get(model, ()):
            return False
        self._waiting[model].remove(item)
        self.unfinished[model] -= 1
        return True

    async def _start_waiting(self, model: str) -> None:
        waiting = self._waiting[model]
        while waiting:
            permit = Permit(self._limiter, self.key_name, model)
            try:
                await permit.take()
            except asyncio.CancelledError:
                permit.release()
                raise
            if waiting:
                self._begin(model, waiting.popleft(), permit)
            else:
                permit.release()
        del self._waiting[model]

    def _begin(self, model: str, item: T, permit: Permit) -> None:
        def end(_: object) -> None:
            permit.release()
            self.unfinished[model] -= 1

        # A callback does the cleanup, since a task that is cancelled before its first step runs no `finally`.
        self.tasks.create_task(self._handle(item, permit)).add_done_callback(end)
