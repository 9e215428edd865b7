"""Ends vLLM's engine core when the agent is killed. Left alone, it would keep the GPU for ever."""

import multiprocessing
import subprocess
import sys

# Each input line lists the live children. The pipe closes when the agent dies, whatever the cause.
_WATCH = """
import os, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
line = ""
for line in sys.stdin:
    pass
for pid in line.split():
    try:
        os.kill(int(pid), signal.SIGKILL)
    except OSError:
        pass
"""


class Reaper:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._others = set(multiprocessing.active_children())
        self._reported_pids: list[int] = []

    def adopt_children(self) -> None:
        """Register the `multiprocessing` children that have started since this object was made."""
        children = set(multiprocessing.active_children()) - self._others
        pids = sorted(child.pid for child in children if child.pid)
        if pids == self._reported_pids:
            return
        if self._process is None:
            self._process = subprocess.Popen(
                [sys.executable, "-ISc", _WATCH], stdin=subprocess.PIPE, bufsize=0
            )
        assert self._process.stdin
        self._process.stdin.write(" ".join(map(str, pids)).encode() + b"\n")
        self._reported_pids = pids

    def close(self) -> None:
        """Kill the children that are still alive."""
        self.adopt_children()
        if self._process:
            self._process.communicate()
            self._process = None
