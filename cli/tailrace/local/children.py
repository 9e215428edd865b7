"""Child processes and temporary folders that do not outlive this process, even if it is killed.

A small shell watches each by reading a pipe whose other end only this process holds. However this process
ends, the kernel closes that end, and the shell cleans up. Unlike PR_SET_PDEATHSIG, this covers grandchildren.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

TAILRACE = [sys.executable, "-P", "-m", "tailrace"]

# The watcher joins the child's process group, and the child takes over the shell's process id.
_WATCHED = """
exec 3<&0 </dev/null
/bin/sh -c 'trap "" HUP INT TERM; read _; kill -s KILL 0' <&3 >/dev/null 2>&1 &
exec "$@" 3<&-
"""
# Writers are being killed at the same moment, so the first try can meet new files.
_REMOVE = 'read _; rm -rf -- "$0" || { sleep 1; rm -rf -- "$0"; }'


def spawn(command: Sequence[str], env: Mapping[str, str], output: int | IO[bytes]) -> subprocess.Popen[bytes]:
    """Start a command in its own process group. Keep the result, since dropping it kills the group."""
    return subprocess.Popen(
        ["/bin/sh", "-c", _WATCHED, "sh", *command],
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=subprocess.STDOUT,
        env=env,
        start_new_session=True,
    )


def kill_group(process: subprocess.Popen[bytes]) -> None:
    """Kill a process that `spawn` started, with all its descendants, and wait for it."""
    assert process.stdin is not None
    if not process.stdin.closed:  # Until then the watcher lives, so the group's id is still ours.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.stdin.close()
    process.wait()


class TemporaryFolder:
    """A folder that is removed on `close`, or when this process ends, even after an `exec`."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="tailrace-"))
        watched, self._held = os.pipe()
        os.set_inheritable(self._held, True)
        quiet = subprocess.DEVNULL
        self._watcher = subprocess.Popen(
            ["/bin/sh", "-c", _REMOVE, self.path],
            stdin=watched,
            stdout=quiet,
            stderr=quiet,
            start_new_session=True,
        )
        os.close(watched)

    def close(self) -> None:
        os.close(self._held)
        self._watcher.wait()
