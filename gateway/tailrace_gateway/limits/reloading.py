"""Reads the keys file again when it changes, or on SIGHUP."""

import asyncio
import contextlib
import logging
import signal
from pathlib import Path

from tailrace_gateway import instruments
from tailrace_gateway.limits.keys import Keyring
from tailrace_runtime.errors import UserError

log = logging.getLogger("tailrace.gateway")
POLL_INTERVAL_S = 0.5


class KeysWatch:
    def __init__(self, path: Path | None) -> None:
        """Create this before the keyring, so that no change to the file is missed between the two."""
        self._path, self._sighup = path, asyncio.Event()
        self._version_read = self._version()
        self._problem: str | None = None
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._sighup.set)

    async def run(self, keyring: Keyring) -> None:
        seen = self._version_read
        while self._path:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._sighup.wait(), POLL_INTERVAL_S)
            before, seen = seen, self._version()
            # Reload only once the file has stopped changing, since half a file may be valid too.
            if self._sighup.is_set() or before == seen != self._version_read:
                self._sighup.clear()
                self._version_read, self._problem = seen, None
                self._reload(keyring)
            elif self._problem and seen == self._version_read:
                # A file can become readable without changing, as after `chmod` or a transient disk error.
                self._reload(keyring)

    def _reload(self, keyring: Keyring) -> None:
        try:
            keyring.load()
        except UserError as error:
            instruments.BAD_KEYS_FILE.set(1)
            if self._problem != str(error):
                log.error("Keeping only the old API keys that are still in the file: %s", error)
            self._problem = str(error)
        else:
            self._problem = None
            instruments.BAD_KEYS_FILE.set(0)
            log.info("Read %d API keys from %s", len(keyring.names), self._path)

    def _version(self) -> tuple[int, int, int] | None:
        """Return the file's version. Follow symlinks, since Kubernetes updates a secret by replacing one."""
        try:
            found = self._path.stat() if self._path else None
        except OSError:
            return None
        return (found.st_ino, found.st_mtime_ns, found.st_size) if found else None
