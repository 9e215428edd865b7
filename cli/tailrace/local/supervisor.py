"""Starts a set of processes, keeps them running, and stops them in order."""

import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from tailrace.local.children import kill_group, spawn

TICK = 0.1
PROGRESS_EVERY = 10.0
FIRST_BACKOFF = 0.5
MAX_BACKOFF = 30.0
# A child that ran this long is not in a crash loop, so its next restart is prompt again.
STABLE_AFTER = 60.0


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@dataclass
class Child:
    name: str
    command: Sequence[str]
    env: Mapping[str, str]
    is_ready: Callable[[], bool]
    after_exit: Callable[[], None] = lambda: None
    process: subprocess.Popen[bytes] | None = field(default=None, init=False)
    ready: bool = field(default=False, init=False)
    started_at: float = field(default=0.0, init=False)
    restart_at: float = field(default=0.0, init=False)
    backoff: float = field(default=0.0, init=False)

    def start(self) -> None:
        # Children write straight to our stderr, so their progress bars work and no relay can stall them.
        self.process = spawn(self.command, self.env, sys.stderr.fileno())
        self.ready, self.started_at = False, time.monotonic()

    def kill(self) -> None:
        if self.process:
            kill_group(self.process)
            self.process = None


class StartFailed(Exception):
    """A child exited before it was ever ready, so starting it again would not help."""

    def __init__(self, name: str, code: int) -> None:
        super().__init__(f"The {name} {describe_exit(code)} before it was ready.")
        self.code = code


def describe_exit(code: int) -> str:
    return f"exited with status {code}" if code >= 0 else f"was killed by signal {-code}"


class Supervisor:
    def __init__(self, children: Sequence[Child]) -> None:
        self.children = children
        self.signals: list[int] = []
        self._were_ready: set[str] = set()

    def run(self, on_ready: Callable[[], object]) -> None:
        """Supervise until the first SIGINT, SIGTERM or SIGHUP, and return with the children still running."""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # Respect nohup.
                signal.signal(number, lambda received, _: self.signals.append(received))
        for child in self.children:
            child.start()
        began = reported = time.monotonic()
        while self._tick() and (waiting := [child.name for child in self.children if not child.ready]):
            if (now := time.monotonic()) - reported >= PROGRESS_EVERY:
                say(f"Still starting after {now - began:.0f} s: {', '.join(waiting)}")
                reported = now
        if not self.signals:
            on_ready()
        while self._tick():
            pass

    def _tick(self) -> bool:
        time.sleep(TICK)
        for child in self.children:
            if not self.signals:
                self._check_child(child)
        return not self.signals

    def _check_child(self, child: Child) -> None:
        now = time.monotonic()
        if child.process is None:
            if now >= child.restart_at:
                child.start()
        elif (code := child.process.poll()) is not None:
            child.kill()  # Its own children may live on, holding a port or the GPU.
            child.after_exit()
            if child.name not in self._were_ready:
                raise StartFailed(child.name, code)
            stable = child.ready and now - child.started_at >= STABLE_AFTER
            doubled = min(max(child.backoff * 2, FIRST_BACKOFF), MAX_BACKOFF)
            child.backoff = FIRST_BACKOFF if stable else doubled
            child.ready, child.restart_at = False, now + child.backoff
            say(f"The {child.name} {describe_exit(code)}: restarting it in {child.backoff:g} s")
        elif not child.ready and child.is_ready():
            child.ready = True
            self._were_ready.add(child.name)
            say(f"The {child.name} is ready (pid {child.process.pid}, {now - child.started_at:.1f} s)")

    def stop(self, names: Sequence[str], grace: float) -> None:
        """Send SIGTERM, and kill what is left after `grace` seconds, or at once after a second signal."""
        children = [child for child in self.children if child.name in names]
        processes = [child.process for child in children if child.process]
        for process in processes:
            process.terminate()
        deadline = time.monotonic() + grace
        while time.monotonic() < deadline and len(self.signals) < 2:
            if all(process.poll() is not None for process in processes):
                break
            time.sleep(TICK / 4)
        for child in children:
            child.kill()
