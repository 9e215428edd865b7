"""The life of a service's process: start, run, drain on a signal, and exit if any of its tasks dies."""

import asyncio
import contextlib
import gc
import logging
import os
import resource
import signal
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import uvloop

from tailrace_runtime.errors import UserError
from tailrace_runtime.service.logs import configure_logs
from tailrace_runtime.service.settings import ServiceSettings

log = logging.getLogger("tailrace")


class Service:
    def __init__(self, settings: ServiceSettings) -> None:
        self.settings = settings
        self.stopping = asyncio.Event()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._main: asyncio.Task[None] | None = None
        self._running = self._skip_drain = False
        self._error: BaseException | None = None
        self._on_exit: list[Callable[[], Awaitable[None]]] = []

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Run work in the background. If it raises, the process exits rather than continue without it."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def on_exit(self, clean_up: Callable[[], Awaitable[None]]) -> None:
        """Register a clean-up, which runs at exit after all tasks have been cancelled."""
        self._on_exit.append(clean_up)

    @property
    def failing(self) -> bool:
        return self._error is not None

    def crash(self, error: BaseException) -> None:
        if self._main and self._error is None:
            self._error = error
            self._main.cancel()

    async def until_stopped(self) -> None:
        """End the start-up, and wait for a signal. From here on, a signal drains rather than cancels."""
        self._running = True
        await self.stopping.wait()

    async def drain(self, busy: Callable[[], bool]) -> None:
        """Wait while there is work, up to the drain timeout or a second signal."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.settings.drain_timeout):
                # Work may be on its way from a sender that does not know about the drain yet.
                await asyncio.sleep(0.25)
                while busy() and not self._skip_drain:
                    await asyncio.sleep(0.05)

    async def run(self, main: Callable[["Service"], Coroutine[Any, Any, None]]) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal)
        self._main = asyncio.create_task(main(self))
        try:
            with contextlib.suppress(asyncio.CancelledError):
                await self._main
        finally:
            for task in self._tasks:
                task.cancel()
            if self._tasks:
                await asyncio.wait(self._tasks, timeout=1)
            for clean_up in self._on_exit:
                await clean_up()
        if self._error:
            raise self._error

    def _on_signal(self) -> None:
        self._skip_drain = self.stopping.is_set()
        self.stopping.set()
        if self._main and not self._running:
            self._main.cancel()

    def _reap(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.crash(error)


def run_service(
    role: str, settings: ServiceSettings, main: Callable[[Service], Coroutine[Any, Any, None]]
) -> int:
    configure_logs(role, settings)
    _allow_many_sockets()
    # A frame makes thousands of short-lived lists. With the default threshold of 700 they would be
    # scanned and promoted again and again, only to be freed by their reference counts. Older generations
    # are collected sooner than by default, or the cycles of finished requests would pile up in them.
    gc.freeze()
    gc.set_threshold(20_000, 2, 5)
    # The policy gives Faust's consumer thread a uvloop too.
    asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    status = 1
    try:
        loop.run_until_complete(Service(settings).run(main))
        status = 0
    except UserError:
        status = 2
        raise
    except Exception:
        log.exception("Exiting after an error")
    finally:
        # A library's thread, such as one that still loads a model, must not keep a finished service alive.
        last_resort = threading.Timer(2, os._exit, [status])
        last_resort.daemon = True
        last_resort.start()
    return status


def _allow_many_sockets() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 65536 if hard < 0 else min(hard, 65536)), hard))
