"""Helpers for retrying and waiting. Queued work and runs have no client to retry their steps."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

from tailrace_gateway.errors import ApiError

T = TypeVar("T")
P = ParamSpec("P")
LONGEST_PAUSE_S = 30


def is_retryable(error: ApiError) -> bool:
    return error.status in (429, 503)


async def pause_after(error: ApiError) -> None:
    """Sleep with jitter, so that requests that were refused together do not retry together."""
    await asyncio.sleep(min(error.retry_after or 1, LONGEST_PAUSE_S) * random.uniform(0.5, 1))


async def retry_forever(call: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Retry the call until it raises no `ApiError`. The Kafka and file store code log why they fail."""
    while True:
        try:
            return await call(*args, **kwargs)
        except ApiError as error:
            await pause_after(error)


async def first_of(*works: Coroutine[Any, Any, Any]) -> None:
    """Run the coroutines until one ends, then cancel the others and wait for their cleanup."""
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(work) for work in works]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
