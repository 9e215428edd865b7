"""Keeps work whose size a client chooses off the event loop, through which every stream's tokens pass.

Each key has only a few jobs in the workers' queue at a time, so its backlog delays none but itself.
"""

import asyncio
import resource
import signal
import sys
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial
from typing import ParamSpec, TypeVar
from weakref import WeakValueDictionary

import anyio
import anyio.to_process

T = TypeVar("T")
P = ParamSpec("P")

# Work on less data than this takes a few milliseconds at most.
LARGE_BYTES = 256 << 10
# A long string is only copied and searched, which is so many times quicker.
TEXT_SPEEDUP = 8
PROCESS_MEMORY_BYTES = 128 << 20
NOTICEABLE_S = 0.02
LONGEST_REST_S = 0.1

_key_name: ContextVar[str | None] = ContextVar("key_name", default=None)


class TooCostly(Exception):
    """The work used up its time or memory."""


class _PerKeyLimit:
    def __init__(self, per_key: int) -> None:
        self._per_key = per_key
        self._by_key: WeakValueDictionary[str | None, asyncio.Semaphore] = WeakValueDictionary()

    async def take(self, begin: Callable[[], Awaitable[T]]) -> T:
        semaphore = self._by_key.setdefault(_key_name.get(), asyncio.Semaphore(self._per_key))
        await semaphore.acquire()

        def end(job: asyncio.Future[T]) -> None:
            semaphore.release()
            if not job.cancelled():
                job.exception()  # Or asyncio would report it, if the caller has left.

        job = asyncio.ensure_future(begin())
        job.add_done_callback(end)
        # The work goes on when its client hangs up, so the turn must too.
        return await asyncio.shield(job)


# Not the loop's default executor: long work must not queue ahead of its name look-ups.
_THREADS = ThreadPoolExecutor(4, "offload")
_THREAD_LIMIT = _PerKeyLimit(per_key=2)
_PROCESSES = anyio.CapacityLimiter(2)
_PROCESS_LIMIT = _PerKeyLimit(per_key=1)


def favour_the_loop() -> None:
    """The loop takes the GIL anew for each socket, and by default would wait 5 ms for a busy thread."""
    sys.setswitchinterval(0.0005)


def work_for(key_name: str | None) -> None:
    """Says whose turns the present task uses."""
    _key_name.set(key_name)


def working_for() -> str | None:
    """Return the name of the key that the present task works for."""
    return _key_name.get()


async def offload(size: int, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Runs work on `size` bytes of data: at once if those are few, else in a thread."""
    if size <= LARGE_BYTES:
        return work(*args, **kwargs)
    began = time.monotonic()
    result = await in_thread(partial(work, *args, **kwargs))
    # The work may have held the GIL throughout. The streams catch up before the request's next step does too.
    if (took := time.monotonic() - began) > NOTICEABLE_S:
        await asyncio.sleep(min(took, LONGEST_REST_S))
    return result


async def in_thread(work: Callable[[], T]) -> T:
    """For Python code, and library calls that are short or release the GIL."""
    return await _THREAD_LIMIT.take(partial(asyncio.get_running_loop().run_in_executor, _THREADS, work))


async def in_process(work: Callable[[], T], cpu_seconds: float) -> T:
    """For what may hold the GIL for long. The work must be picklable. Raises `TooCostly`."""
    begin = partial(anyio.to_process.run_sync, _within_limits, work, cpu_seconds, limiter=_PROCESSES)
    try:
        return await _PROCESS_LIMIT.take(begin)
    except anyio.BrokenWorkerProcess as error:
        # It has a message only if the process could not start, which is no fault of the work.
        if error.args:
            raise
        raise TooCostly from None


def _within_limits(work: Callable[[], T], cpu_seconds: float) -> T:
    """Runs in the other process, which either limit kills."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _, allowed = resource.getrlimit(resource.RLIMIT_DATA)
    if allowed == resource.RLIM_INFINITY or allowed > PROCESS_MEMORY_BYTES:
        resource.setrlimit(resource.RLIMIT_DATA, (PROCESS_MEMORY_BYTES, PROCESS_MEMORY_BYTES))
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    try:
        return work()
    except MemoryError:
        raise TooCostly from None
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
