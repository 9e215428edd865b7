"""Finds a cluster's own database, and tells it from any other.

The database has a random id, and the `cluster` topic names that id. So a process with a mistaken URL notices
that, and never takes an empty database for one from which everything was deleted.
"""

import secrets
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from sqlalchemy import Connection, select, update

from tailrace_runtime.database import tables
from tailrace_runtime.database.connection import SQLITE, Connections, use_write_ahead_log
from tailrace_runtime.database.migrations import migrate, version_of
from tailrace_runtime.errors import UserError
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.registry import Registry
from tailrace_runtime.service.folders import data_home, make_private
from tailrace_runtime.service.settings import DatabaseSettings
from tailrace_schemas.records.cluster import DATABASE_KEY, OwnDatabase

FILE_NAME = "tailrace.sqlite"


class WrongDatabase(UserError):
    """The database is not the cluster's own."""


class Installation(NamedTuple):
    """The row of the table of that name."""

    database_id: str
    cluster: str
    imported_from: str | None
    files_id: str
    files_url: str | None
    has_files: bool


def cluster_folder(cluster: Cluster) -> Path:
    """Return the folder on which this machine's processes of one cluster agree with no setting."""
    return make_private(make_private(data_home() / "clusters") / quote(cluster.name, safe="@"))


def database_url(settings: DatabaseSettings, cluster: Cluster, registry: Registry) -> str:
    if settings.database_url:
        return settings.database_url.get_secret_value()
    if not cluster.is_local:
        raise UserError(
            f"--database-url is required, since Kafka at {settings.kafka} is not on this machine. "
            "Give every service the same postgresql://… URL."
        )
    own = registry.get(DATABASE_KEY, OwnDatabase)
    if own and not own.sqlite_path:
        raise UserError(
            "This cluster has a database elsewhere. Give the same --database-url as its services."
        )
    return f"{SQLITE}{own.sqlite_path if own else cluster_folder(cluster) / FILE_NAME}"


def read_installation(connection: Connection) -> Installation | None:
    row = connection.execute(select(tables.installation)).first() if version_of(connection) else None
    return Installation(*row) if row else None


async def find_installation(connections: Connections, timeout_s: float | None = None) -> Installation | None:
    """Return the database's own description, or None if it is empty. This changes nothing."""
    if connections.is_missing_file:
        return None
    return await connections.run(read_installation, writes=False, timeout_s=timeout_s)


async def install(connections: Connections, cluster: Cluster) -> Installation:
    """Create or migrate the tables. An empty database gets its id, and is noted as this cluster's."""

    def work(connection: Connection) -> Installation:
        migrate(connection)
        if found := read_installation(connection):
            return found
        new = Installation(secrets.token_hex(16), cluster.name, None, secrets.token_hex(16), None, False)
        connection.execute(tables.installation.insert(), new._asdict())
        return new

    connections.create_file()
    await connections.run(use_write_ahead_log, writes=False)
    return await connections.run(work, writes=True)


def check_is_own(found: Installation | None, name: str, cluster: Cluster, registry: Registry) -> None:
    """Raise `WrongDatabase` unless the database is the cluster's own, or may become that."""
    own = registry.get(DATABASE_KEY, OwnDatabase)
    if own is None and (found is None or found.cluster == cluster.name):
        return
    if own and found and own.id == found.database_id:
        return
    problem = "not the one that this cluster uses" if found else "empty, but this cluster has one"
    raise WrongDatabase(
        f"The database {name} is {problem}. Correct --database-url. "
        "To use this one from now on, run `tailrace restore` or `tailrace adopt database`."
    )


def own_database(found: Installation, connections: Connections, cluster: Cluster) -> OwnDatabase:
    path = str(connections.path) if connections.path and cluster.is_local else None
    return OwnDatabase(id=found.database_id, sqlite_path=path)


async def adopt(connections: Connections, cluster: Cluster, registry: Registry) -> None:
    """Make a database the cluster's own, in place of any other."""
    found = await install(connections, cluster)
    own = registry.get(DATABASE_KEY, OwnDatabase)
    has_imported = bool(own and own.has_imported)
    # What is left in the old topics after an import is out of date, and must not be imported again.
    values = {"cluster": cluster.name, "imported_from": cluster.name if has_imported else found.imported_from}
    await connections.run(partial(update_installation, **values), writes=True)
    await registry.replace(
        DATABASE_KEY,
        own_database(found, connections, cluster).model_copy(update={"has_imported": has_imported}),
    )


def update_installation(connection: Connection, /, **values: object) -> None:
    connection.execute(update(tables.installation).values(**values))
