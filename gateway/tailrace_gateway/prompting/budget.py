"""Prepares a prompt on the event loop if that is quick, and otherwise in a thread, with a time limit."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from tailrace_gateway.errors import ApiError
from tailrace_gateway.offload import in_thread

T = TypeVar("T")

INLINE_SECONDS = 0.002
MAX_SECONDS = 20.0
_SLICE_SECONDS = 0.0005


class TooLongForLoop(Exception):
    """The work has to start again in a thread."""


class Budget:
    """The time that some work may take. The work calls `check` between its steps."""

    __slots__ = ("_deadline", "_next_stop", "inline")

    def __init__(self, *, inline: bool = False) -> None:
        now = time.monotonic()
        self.inline = inline
        # The deadline is in thread CPU time, so that a busy gateway does not reject a cheap prompt.
        self._deadline = time.thread_time() + MAX_SECONDS
        self._next_stop = now + (INLINE_SECONDS if inline else _SLICE_SECONDS)

    def check(self) -> None:
        if time.monotonic() < self._next_stop:
            return
        self.need_thread()
        if time.thread_time() > self._deadline:
            raise ApiError(400, f"Preparing this prompt took more than {MAX_SECONDS:g} s.", param="messages")
        # Sleeping lets the event loop run without competing for the GIL.
        time.sleep(_SLICE_SECONDS / 2)
        self._next_stop = time.monotonic() + _SLICE_SECONDS

    def need_thread(self) -> None:
        """Restart the work in a thread if it is on the event loop. Call this before a slow step."""
        if self.inline:
            raise TooLongForLoop


async def run(work: Callable[[Budget], T]) -> T:
    """Run `work` on the event loop, and restart it in a thread if it is slow. It must be safe to repeat."""
    with suppress(TooLongForLoop):
        return work(Budget(inline=True))
    return await in_thread(lambda: work(Budget()))
