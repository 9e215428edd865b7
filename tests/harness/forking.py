"""Starts a `tailrace` command by forking a server that has imported its modules already.

The tests start hundreds of commands, and imports are most of what each start costs. A forked command is a
process like any other, with its own group, signals and exit code. `python forking.py SOCKET MODULE...` is the
server.
"""

import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
from contextlib import suppress

# As in `tailrace.local.children`, a shell kills the group once the test's end of the connection closes.
_WATCHER = ["/bin/sh", "-c", 'trap "" HUP INT TERM; read _; kill -s KILL 0']


class Forked:
    """A process that the server at `address` has forked, with the methods of `Popen` that tests use."""

    def __init__(self, address, arguments, env, stdin, stdout, stderr):
        self._connection, self._returncode = socket.socket(socket.AF_UNIX), None
        self._connection.connect(address)
        request = json.dumps([arguments, env, os.getcwd()]).encode()
        socket.send_fds(self._connection, [request], [stdin.fileno(), stdout.fileno(), stderr.fileno()])
        self._connection.sendall(b"\n")
        self.pid = self._receive()

    def _receive(self):
        return int(self._connection.recv(16, socket.MSG_WAITALL))

    def poll(self, timeout=0):
        if self._returncode is None:
            connection = select.poll()
            connection.register(self._connection, select.POLLIN)
            if connection.poll(timeout * 1000):
                self._returncode = self._receive()
        return self._returncode

    def wait(self, timeout):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
        return self._returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill_group(self):
        if self._connection.fileno() != -1:  # Until then the watcher lives, so the group's id is still ours.
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self.wait(60)
            self._connection.close()


def _fork_for_each_connection(listener):
    """Return the connection in each child. The server itself never returns."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        connection, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return connection
        connection.close()


def _become_command(connection):
    """Fork again. The parent stays to report the exit code, and the child returns to run the command."""
    first_byte, standard_files, _, _ = socket.recv_fds(connection, 1, 3)
    with connection.makefile("rb") as rest:
        arguments, env, folder = json.loads(first_byte + rest.readline())
    os.setsid()
    if pid := os.fork():
        with suppress(OSError):
            connection.sendall(b"%16d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    os.setsid()
    os.posix_spawn(_WATCHER[0], _WATCHER, {}, file_actions=[(os.POSIX_SPAWN_DUP2, connection.fileno(), 0)])
    with connection:
        connection.sendall(b"%16d" % os.getpid())
    for number, file in enumerate(standard_files):
        os.dup2(file, number)
        os.close(file)
    os.chdir(folder)
    os.environ.update(env)
    sys.argv[1:] = arguments


if __name__ == "__main__":
    server = socket.socket(socket.AF_UNIX)
    server.bind(f"{sys.argv[1]}.new")
    server.listen()
    os.rename(f"{sys.argv[1]}.new", sys.argv[1])
    gc.disable()
    for module in sys.argv[2:]:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    _become_command(_fork_for_each_connection(server))
    runpy.run_module("tailrace", run_name="__main__", alter_sys=True)
