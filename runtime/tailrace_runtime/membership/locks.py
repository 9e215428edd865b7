"""Lets a process know for certain that a predecessor on this machine has died, and read its note.

Each process holds the lock of a small file. The kernel frees the lock when the process ends for any reason,
and never while it is only slow. A process that exits cleanly removes the file.
"""

import contextlib
import fcntl
import hashlib
import logging
import os
import socket
import tempfile
from pathlib import Path

from tailrace_runtime.service.settings import KafkaSettings

log = logging.getLogger("tailrace")
NOTE_BYTES = 64


class ProcessLock:
    def __init__(self, settings: KafkaSettings, role: str) -> None:
        # The previous holder's note, if this process has taken over a dead process's lock.
        self.inherited: str | None = None
        self._held: tuple[Path, int] | None = None
        owner = repr((socket.gethostname(), settings.kafka, settings.prefix))
        prefix = f"tailrace-{role}-{hashlib.sha256(owner.encode()).hexdigest()[:16]}-"
        try:
            if not any(self._take(file) for file in Path(tempfile.gettempdir()).glob(f"{prefix}*")):
                descriptor, name = tempfile.mkstemp(prefix=prefix)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                self._held = Path(name), descriptor
                self.note("")
        except OSError as error:
            log.warning("After a kill, a restart will not shorten the pause: TMPDIR is of no use (%s)", error)

    def note(self, text: str) -> None:
        """Write a note that a successor reads if this process dies."""
        if self._held:
            with contextlib.suppress(OSError):
                os.pwrite(self._held[1], text.encode().ljust(NOTE_BYTES), 0)

    def release(self) -> None:
        if self._held:
            self._held[0].unlink(missing_ok=True)

    def _take(self, file: Path) -> bool:
        """Try to lock a file, unless it is empty (still being made) or another user's (untrusted)."""
        try:
            descriptor = os.open(file, os.O_RDWR | os.O_NOFOLLOW)
        except OSError:
            return False
        status = os.fstat(descriptor)
        with contextlib.suppress(OSError):
            if status.st_uid == os.getuid() and status.st_size:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self.inherited = os.read(descriptor, NOTE_BYTES).decode(errors="replace").strip() or None
                self._held = file, descriptor
                return True
        os.close(descriptor)
        return False
