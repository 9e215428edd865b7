"""A real PostgreSQL server, and plain SQL on either kind of database."""

import os
import shutil
import signal
import subprocess
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import sqlalchemy

from tailrace.local.children import TemporaryFolder
from tailrace_runtime.database.connection import Connections, DatabaseFailed
from tests.harness.ports import free_port
from tests.harness.processes import Process
from tests.harness.programs import program
from tests.harness.waiting import block_on, wait_gone


def sql(url, statement, **parameters):
    """Runs one statement in a transaction of its own, and returns its rows."""

    def work(connection):
        result = connection.execute(sqlalchemy.text(statement), parameters)
        return [tuple(row) for row in result] if result.returns_rows else []

    return run_on(url, work)


def run_on(url, work):
    async def run():
        connections = Connections(url)
        try:
            return await connections.run(work, writes=False)
        finally:
            await connections.close()

    return block_on(run())


def _program(name):
    """Debian keeps the server's programs out of PATH."""
    return max(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"), default=None) or program(name)


class Postgres(Process):
    """Starts at once, on loopback, with its data in a folder of its own. Call `wait_ready`."""

    def __init__(self, log_folder, port=None):
        self.port, self._folder = port or free_port(), TemporaryFolder()
        self.data, as_user = self._folder.path / "data", []
        if os.geteuid() == 0:  # The server refuses to run as root.
            shutil.chown(self._folder.path, 65534, 65534)
            as_user = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
        create = [
            _program("initdb"),
            "-D",
            self.data,
            "-U",
            "tailrace",
            "-A",
            "trust",
            "-E",
            "UTF8",
            "--no-sync",
        ]
        subprocess.run([*as_user, *create], check=True, capture_output=True, cwd="/")
        options = ["-D", self.data, "-p", self.port, "-h", "127.0.0.1", "-k", "", "-N", 300]
        super().__init__(
            [*as_user, _program("postgres"), *options], Path(log_folder) / f"postgres-{self.port}.log"
        )

    def url(self, name="postgres"):
        return f"postgresql://tailrace@127.0.0.1:{self.port}/{name}"

    def new_database(self, name=None):
        """Returns the URL of an empty database."""
        name = name or f"test_{uuid.uuid4().hex[:8]}"
        run_on(
            self.url(),
            lambda one: [one.exec_driver_sql(text).close() for text in ("COMMIT", f"CREATE DATABASE {name}")],
        )
        return self.url(name)

    def is_ready(self):
        with suppress(DatabaseFailed):
            return sql(self.url(), "SELECT 1")

    def wait_ready(self):
        self.wait_until(self.is_ready, "PostgreSQL to be ready")
        return self

    def kill(self):
        """Returns when its children are gone too, since a new server refuses to start beside one of them."""
        children = []
        if self.returncode is None:
            self.signal(signal.SIGSTOP)  # So that it starts no child that the list would miss.
            children = self.descendants()
        super().kill()
        for child in children:  # Each has a session of its own.
            with suppress(psutil.NoSuchProcess):
                child.kill()
        wait_gone(children)

    def __exit__(self, *_):
        self.kill()
        self._folder.close()
