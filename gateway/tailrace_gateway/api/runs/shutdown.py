"""Lets a process that stops finish the steps that a successor could not take over."""

import asyncio
import contextlib
from collections.abc import AsyncIterator


class Shutdown:
    def __init__(self) -> None:
        self.has_begun = False
        self.steps_under_way = 0

    @contextlib.asynccontextmanager
    async def postponed(self) -> AsyncIterator[None]:
        """Have the shutdown wait for this block. Once it has begun, wait here to be cancelled."""
        if self.has_begun:
            await asyncio.Event().wait()
        self.steps_under_way += 1
        try:
            yield
        finally:
            self.steps_under_way -= 1
