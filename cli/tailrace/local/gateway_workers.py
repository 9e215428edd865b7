"""`tailrace gateway --workers N`: one process that holds the port and keeps N workers running.

`python -m tailrace.local.gateway_workers FOLDER NUMBER` is one worker. Its options are in the environment.
"""

import argparse
import contextlib
import os
import signal
import socket
import sys
import threading
from pathlib import Path

from tailrace.local.children import TemporaryFolder
from tailrace.local.supervisor import Child, StartFailed, Supervisor, say
from tailrace.options.parsing import as_environment, read_options
from tailrace_gateway.app import serve
from tailrace_gateway.http.joint_metrics import socket_of
from tailrace_gateway.http.server import open_port
from tailrace_gateway.limits.worker_group import WorkerGroup
from tailrace_runtime.errors import UserError
from tailrace_runtime.service.lifecycle import run_service
from tailrace_runtime.service.settings import GatewaySettings

# Time allowed after the drain timeout, for a worker's last writes.
EXIT_MARGIN_S = 6
_LISTENER_SOCKET = "port"


def run_workers(settings: GatewaySettings) -> int:
    with open_port(settings) as listener, contextlib.closing(TemporaryFolder()) as scratch:
        _share_listener(listener, scratch.path)
        workers = [_worker(settings, scratch.path, number) for number in range(settings.workers)]
        supervisor = Supervisor(workers)

        def forward_signal(number: int, _: object) -> None:
            for worker in workers:
                if worker.ready and worker.process:
                    worker.process.send_signal(number)

        # SIGHUP asks a gateway to read its keys again. The supervisor would stop on it, unless it is ignored.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        try:
            supervisor.run(on_ready=lambda: signal.signal(signal.SIGHUP, forward_signal))
        except StartFailed as failure:
            say(f"tailrace gateway: {failure}")
            return max(failure.code, 1)
        finally:
            # Close the port first, or clients would queue on a port where no worker accepts them.
            listener.close()
            supervisor.stop([worker.name for worker in workers], settings.drain_timeout + EXIT_MARGIN_S)
    return 0


def _worker(settings: GatewaySettings, folder: Path, number: int) -> Child:
    def serves() -> bool:
        return child.process is not None and socket_of(folder, child.process.pid).exists()

    command = [sys.executable, "-P", "-m", __name__, str(folder), str(number)]
    env = os.environ | as_environment(settings)
    group = WorkerGroup(folder, number, settings.workers)
    child = Child(f"worker {number + 1}", command, env, serves, after_exit=group.reset_live_counters)
    return child


def _share_listener(listener: socket.socket, folder: Path) -> None:
    """Pass the listener over a Unix socket. If workers inherited it, their watchers would keep it open."""
    unix_socket = socket.create_server(str(folder / _LISTENER_SOCKET), family=socket.AF_UNIX)

    def answer() -> None:
        while True:
            connection, _ = unix_socket.accept()
            with connection, contextlib.suppress(OSError):
                socket.send_fds(connection, [b"."], [listener.fileno()])

    threading.Thread(target=answer, name="port", daemon=True).start()


def _work(folder: Path, number: int) -> int:
    settings = read_options(GatewaySettings, argparse.Namespace())
    with socket.socket(socket.AF_UNIX) as unix_socket:
        unix_socket.connect(str(folder / _LISTENER_SOCKET))
        _, (descriptor,), _, _ = socket.recv_fds(unix_socket, 1, 1)
    os.set_inheritable(descriptor, False)
    worker_group, listener = WorkerGroup(folder, number, settings.workers), socket.socket(fileno=descriptor)
    try:
        return run_service(
            "gateway", settings, lambda service: serve(service, settings, worker_group, listener)
        )
    except UserError as error:
        say(f"tailrace gateway: {error}")
        return 2


if __name__ == "__main__":
    sys.exit(_work(Path(sys.argv[1]), int(sys.argv[2])))
