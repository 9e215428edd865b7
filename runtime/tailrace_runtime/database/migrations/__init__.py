"""Brings a database's tables up to this release's version, with Alembic."""

from pathlib import Path

from sqlalchemy import Connection, func, inspect, select, text

from tailrace_runtime.errors import UserError

VERSION_TABLE = "tailrace_version"
# This is the last file in `versions`. Knowing it saves importing Alembic at every start.
LATEST = "0003"
_LOCK_NUMBER = 0x7461696C


def version_of(connection: Connection) -> str | None:
    """Return the version of the tables, or None if the database has none of Tailrace's."""
    if not inspect(connection).has_table(VERSION_TABLE):
        return None
    version: str | None = connection.scalar(text(f"SELECT version_num FROM {VERSION_TABLE}"))
    if version and version > LATEST:
        raise UserError(f"The database has version {version}, which needs a newer release of Tailrace.")
    return version


def migrate(connection: Connection) -> None:
    """Migrate within the caller's transaction. Processes that start together take turns."""
    if connection.dialect.name == "postgresql":
        connection.execute(select(func.pg_advisory_xact_lock(_LOCK_NUMBER)))
    if version_of(connection) == LATEST:
        return
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    command.upgrade(config, LATEST)
