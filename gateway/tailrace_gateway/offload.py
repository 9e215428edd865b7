"""Keeps work whose size a client chooses off the event loop, through which every stream's tokens pass.

Each API key has only a few jobs in the workers' queue at a time, so its backlog delays no other key.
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
# A long string is only copied and searched, which is this many times quicker than other work on its bytes.
TEXT_SPEEDUP = 8
PROCESS_MEMORY_BYTES = 128 << 20
NOTICEABLE_S = 0.02
MAX_PAUSE_S = 0.1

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
                job.exception()  # Otherwise asyncio logs the error if the caller has left.

        job = asyncio.ensure_future(begin())
        job.add_done_callback(end)
        # The work goes on when its client hangs up, so the semaphore must stay held until the work ends.
        return await asyncio.shield(job)


# The loop's default executor is not used, since long work must not queue ahead of its DNS lookups.
_THREADS = ThreadPoolExecutor(4, "offload")
_THREAD_LIMIT = _PerKeyLimit(per_key=2)
_PROCESSES = anyio.CapacityLimiter(2)
_PROCESS_LIMIT = _PerKeyLimit(per_key=1)


def shorten_gil_switch_interval() -> None:
    """Shorten the GIL's switch interval, or the loop would wait 5 ms for a busy thread at every socket."""
    sys.setswitchinterval(0.0005)


def set_current_key(key_name: str | None) -> None:
    """Count the current task's offloaded work against the given API key."""
    _key_name.set(key_name)


def current_key() -> str | None:
    """Return the name of the API key that the current task works for."""
    return _key_name.get()


async def offload(size: int, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Run work on `size` bytes of data: inline if the data is small, otherwise in a thread."""
    if size <= LARGE_BYTES:
        return work(*args, **kwargs)
    began = time.monotonic()
    result = await in_thread(partial(work, *args, **kwargs))
    # The work may have held the GIL throughout, so let the streams catch up before the request's next step.
    if (took := time.monotonic() - began) > NOTICEABLE_S:
        await asyncio.sleep(min(took, MAX_PAUSE_S))
    return result


async def in_thread(work: Callable[[], T]) -> T:
    """Run work in a thread. This suits Python code, and library calls that are short or release the GIL."""
    return await _THREAD_LIMIT.take(partial(asyncio.get_running_loop().run_in_executor, _THREADS, work))


async def in_process(work: Callable[[], T], cpu_seconds: float) -> T:
    """Run picklable work that may hold the GIL for long in another process. Raise `TooCostly` at a limit."""
    begin = partial(anyio.to_process.run_sync, _within_limits, work, cpu_seconds, limiter=_PROCESSES)
    try:
        return await _PROCESS_LIMIT.take(begin)
    except anyio.BrokenWorkerProcess as error:
        # The error has a message only if the process could not start, which is not the work's fault.
        if error.args:
            raise
        raise TooCostly from None


def _within_limits(work: Callable[[], T], cpu_seconds: float) -> T:
    """Run the work under CPU and memory limits. This runs in the child process, which either limit kills."""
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
