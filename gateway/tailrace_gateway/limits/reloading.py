"""Reads files of settings again when they change, or on SIGHUP."""

import asyncio
import contextlib
import logging
import signal
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from prometheus_client import Gauge

from tailrace_runtime.errors import UserError

log = logging.getLogger("tailrace.gateway")
POLL_INTERVAL_S = 0.5


class FileWatch:
    def __init__(self, path: Path | None, is_bad: Gauge, on_error: str, retry_s: float = 0) -> None:
        """Create this before the first read, so that no change is missed. `on_error` begins a log line."""
        # A reload may add the files that the first one names.
        self.paths = [path] if path else []
        self.is_due = asyncio.Event()
        self._is_bad, self._on_error, self._retry_s = is_bad, on_error, retry_s
        self._version_read = self._version()
        self._problem: str | None = None
        self._read_at = 0.0

    async def run(self, reload: Callable[[], Awaitable[None]]) -> None:
        seen = self._version_read
        while self.paths:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.is_due.wait(), POLL_INTERVAL_S)
            before, seen = seen, self._version()
            # Reload only once the file has stopped changing, since half a file may be valid too.
            if self.is_due.is_set() or before == seen != self._version_read:
                self.is_due.clear()
                self._version_read, self._problem = seen, None
                await self._reload(reload)
            elif (
                self._problem
                and seen == self._version_read
                and time.monotonic() - self._read_at > self._retry_s
            ):
                # A file can become readable without changing, as after `chmod` or a transient disk error.
                await self._reload(reload)

    async def _reload(self, reload: Callable[[], Awaitable[None]]) -> None:
        try:
            await reload()
        except UserError as error:
            if self._problem != str(error):
                log.error("%s: %s", self._on_error, error)
            self._problem = str(error)
        else:
            self._problem = None
        self._read_at = time.monotonic()
        self._is_bad.set(self._problem is not None)

    def _version(self) -> list[tuple[int, int, int] | None]:
        return list(map(_version_of, self.paths))


def _version_of(path: Path) -> tuple[int, int, int] | None:
    """Follow symlinks, since Kubernetes updates a secret by replacing one."""
    try:
        found = path.stat()
    except OSError:
        return None
    return found.st_ino, found.st_mtime_ns, found.st_size


def reload_on_sighup(*watches: FileWatch) -> None:
    def on_sighup() -> None:
        for watch in watches:
            watch.is_due.set()

    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, on_sighup)
