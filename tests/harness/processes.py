"""Real processes, with their output in files."""

import functools
import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil

from tailrace.local.children import TAILRACE, TemporaryFolder, kill_group, spawn
from tests.harness.waiting import TIMEOUT, get, wait_for

LOG_FILES: list[Path] = []


@functools.cache
def _data_home():
    return TemporaryFolder()


def environment(extra=None):
    """Ours, without the developer's own Tailrace settings and data. A value of None removes a variable."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("TAILRACE_")}
    env |= {name: os.environ[name] for name in os.environ if name.endswith("_MIRROR")}
    env["XDG_DATA_HOME"] = _data_home().path
    env |= {"PYTHONUNBUFFERED": "1", "PYTHONDONTWRITEBYTECODE": None, "OMP_NUM_THREADS": "1", **(extra or {})}
    return {name: str(value) for name, value in env.items() if value is not None}


def peak_mb(pid):
    """The most memory that it has had resident. Zero if it is gone."""
    with suppress(OSError, StopIteration):
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1024
    return 0


def run(*arguments, env=None, input=None, timeout=TIMEOUT):
    """Runs `tailrace ARGUMENTS` to its end, and returns the `CompletedProcess` with text output."""
    command = [*TAILRACE, *map(str, arguments)]
    return subprocess.run(
        command, env=environment(env), input=input or "", capture_output=True, text=True, timeout=timeout
    )


class Process:
    """Any command, started at once. As a context manager it is killed at the end, with its descendants."""

    def __init__(self, command, log_file, env=None):
        self.command, self.log_file, self.env = [*map(str, command)], Path(log_file), environment(env)
        self.log_file.parent.mkdir(parents=True, exist_ok=True)
        LOG_FILES.append(self.log_file)
        self._start()

    def _start(self):
        self.stopped = False  # By the test, as opposed to a crash.
        with self.log_file.open("ab") as log:
            self._popen = spawn(self.command, self.env, log)

    @property
    def pid(self):
        return self._popen.pid

    @property
    def returncode(self):
        """None while it runs."""
        return self._popen.poll()

    @property
    def log(self):
        """Its stdout and stderr so far, over all restarts."""
        return self.log_file.read_text(errors="replace")

    def descendants(self):
        """As `psutil` processes, without the watcher that ties this one to pytest."""
        return [
            process
            for process in psutil.Process(self.pid).children(recursive=True)
            if not (process.name() == "sh" and os.getpgid(process.pid) == self.pid)
        ]

    def wait_until(self, condition, what="the condition", timeout=TIMEOUT, interval=0.05):
        """As `wait_for`, but fails as soon as the process has exited."""

        def check():
            exited = self.returncode is not None
            result = condition()
            assert result or not exited, (
                f"{self.log_file.stem} exited ({self.returncode}):\n{self.log[-4000:]}"
            )
            return result

        return wait_for(check, what, timeout, interval)

    def signal(self, number):
        """Signals the process alone, not its descendants."""
        self.stopped = number != signal.SIGCONT
        self._popen.send_signal(number)

    def wait(self, timeout=TIMEOUT):
        """Waits for its exit, and returns the exit code."""
        return self._popen.wait(timeout)

    def terminate(self, wait=True):
        """SIGTERM. Returns the exit code, or at once with `wait=False`."""
        self.signal(signal.SIGTERM)
        return self.wait() if wait else None

    def kill(self):
        """kill -9, for it and its descendants. Returns when it is gone."""
        self.stopped = True
        kill_group(self._popen)

    def restart(self):
        """Kills it if it still runs, and starts the same command again, on the same ports."""
        self.kill()
        self._start()
        return self

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


class Service(Process):
    """A process that serves /health, /ready and /metrics at `url`."""

    def __init__(self, command, log_file, port, env=None):
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        super().__init__(command, log_file, env)

    def is_ready(self):
        return get(f"{self.url}/ready")[0] == 200

    def wait_ready(self, timeout=TIMEOUT):
        self.wait_until(self.is_ready, f"{self.log_file.stem} to be ready", timeout)
        return self
