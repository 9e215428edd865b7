"""Real processes, with their output in files."""

import functools
import os
import signal
import subprocess
import sys
import tempfile
import threading
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

from tailrace.local.children import TAILRACE, TemporaryFolder, kill_group, spawn
from tailrace.main import COMMANDS
from tests.harness import forking
from tests.harness.waiting import TIMEOUT, get, wait_for

LOG_FILES: list[Path] = []
# `up` and `broker` start other programs, and their tests are about how processes start.
FORKED_COMMANDS = COMMANDS.keys() - {"up", "broker"}
_FORKING = threading.Lock()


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


@functools.lru_cache(maxsize=16)
def _fork_server(modules, env):
    """Return the server's address and its process, which is killed when the cache drops it."""
    address = _data_home().path / uuid.uuid4().hex[:8]
    command = [sys.executable, "-P", forking.__file__, str(address), *modules]
    server = spawn(command, dict(env), subprocess.DEVNULL)
    wait_for(address.exists, "the fork server", interval=0.01)
    return str(address), server


def _can_fork(command):
    return (
        Process.forks and command[: len(TAILRACE)] == TAILRACE and command[len(TAILRACE)] in FORKED_COMMANDS
    )


def _fork(command, env, *standard_files):
    arguments = command[len(TAILRACE) :]
    modules = [f"tailrace.commands.{arguments[0]}"]
    if arguments[0] == "engine" and {"transformers", "vllm"} & set(arguments):
        modules.append("transformers.modeling_utils")
    elif arguments[0] in ("gateway", "pipeline", "dispatcher"):
        modules += ["alembic.command", "aiosqlite", "sqlalchemy.dialects.sqlite"]
    # Libraries read the environment when they are imported, so each environment has servers of its own.
    shared = {name: env[name] for name in env if not name.startswith(("TAILRACE_", "PYTEST_"))}
    with _FORKING:
        address, _ = _fork_server(tuple(modules), frozenset(shared.items()))
        return forking.Forked(address, arguments, env, *standard_files)


def run(*arguments, env=None, input=None, timeout=TIMEOUT):
    """Runs `tailrace ARGUMENTS` to its end, and returns the `CompletedProcess` with text output."""
    command, env = [*TAILRACE, *map(str, arguments)], environment(env)
    if not arguments or not _can_fork(command):
        return subprocess.run(
            command, env=env, input=input or "", capture_output=True, text=True, timeout=timeout
        )
    with (
        tempfile.TemporaryFile("w+") as stdin,
        tempfile.TemporaryFile("w+") as stdout,
        tempfile.TemporaryFile("w+") as stderr,
    ):
        stdin.write(input or ""), stdin.seek(0)
        process = _fork(command, env, stdin, stdout, stderr)
        try:
            returncode = process.wait(timeout)
        finally:
            process.kill_group()
        stdout.seek(0), stderr.seek(0)
        return subprocess.CompletedProcess(command, returncode, stdout.read(), stderr.read())


class Process:
    """Any command, started at once. As a context manager it is killed at the end, with its descendants."""

    # Tests fork Tailrace's commands. Benchmarks measure starts and memory, and so do not.
    forks = False

    def __init__(self, command, log_file, env=None):
        self.command, self.log_file, self.env = [*map(str, command)], Path(log_file), environment(env)
        self.log_file.parent.mkdir(parents=True, exist_ok=True)
        LOG_FILES.append(self.log_file)
        self._start()

    def _start(self):
        self.stopped = False  # By the test, as opposed to a crash.
        with self.log_file.open("ab") as log, open(os.devnull) as nothing:
            if _can_fork(self.command):
                self._popen = _fork(self.command, self.env, nothing, log, log)
            else:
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
        if isinstance(self._popen, forking.Forked):
            self._popen.kill_group()
        else:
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
