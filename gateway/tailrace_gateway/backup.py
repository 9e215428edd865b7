"""Backups. A backup is a ZIP archive of a SQLite copy of the database, and of the objects that it names."""

import contextlib
import tempfile
import zipfile
import zlib
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import BinaryIO

from sqlalchemy import URL, Connection, Table, create_engine, delete, func, select, union, update

from tailrace_gateway.storage import garbage
from tailrace_gateway.storage.file_store import FileStore, write_marker
from tailrace_gateway.storage.objects import READ_BYTES, Objects
from tailrace_gateway.storage.runs import NOBODY
from tailrace_gateway.teams.store import begin_change
from tailrace_runtime.clock import now_ms
from tailrace_runtime.database import tables
from tailrace_runtime.database.connection import Connections
from tailrace_runtime.database.identity import Installation, read_installation, update_installation
from tailrace_runtime.database.migrations import migrate
from tailrace_runtime.database.statements import pages
from tailrace_runtime.encoding.records import encode
from tailrace_runtime.encoding.runs import encode_runs
from tailrace_runtime.errors import UserError
from tailrace_runtime.events import error_event
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_schemas.records.tokens import RECORDS_LOST, Failure

DATABASE, OBJECTS = "database.sqlite", "objects/"
ROWS_AT_ONCE = 50
MAX_TRIES = 5
_RESTORED = Failure(
    code="restored", message="The database was restored from a backup while this response ran."
)
# The other tables belong to the database itself, and a restore keeps them.
_CONTENT = [
    table for table in tables.metadata.sorted_tables if table not in (tables.installation, tables.leases)
]
_PATHS = union(
    select(tables.files.c.path), select(tables.batches.c.input_path), select(tables.batches.c.results_path)
)


async def write_backup(store: FileStore, output: BinaryIO) -> list[str]:
    """Write a backup as of one moment. Return the paths of any objects that the store has lost."""
    with zipfile.ZipFile(output, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        lost: set[str] = set()
        for _ in range(MAX_TRIES):
            with _scratch_file() as file:
                with _sqlite(file) as copy:
                    migrate(copy)
                    copy.execute(delete(tables.teams_version))
                    await store.database.read(_copy_snapshot, copy)
                    paths = _object_paths(copy)
                # An object may be deleted after the snapshot. The next try copies only what is new.
                new = paths - _archived(archive)
                missing = {path for path in new if not await _add_object(archive, store, path)}
                if missing <= lost:
                    archive.write(file, DATABASE)
                    return sorted(missing)
                lost |= missing
    raise UserError(f"Files kept changing through {MAX_TRIES} tries. Try again when fewer batches run.")


def _copy_snapshot(source: Connection, copy: Connection) -> None:
    if source.dialect.name == "sqlite":
        source.exec_driver_sql("BEGIN")
    else:
        source.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        source.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
    _copy_rows(source, copy, [tables.installation, *_CONTENT])


async def _add_object(archive: zipfile.ZipFile, store: FileStore, path: str) -> bool:
    """Add an object whole, or not at all. Return whether it exists."""
    with _scratch_file() as file:
        try:
            with file.open("wb") as content:
                async for chunk in store.read(path):
                    content.write(chunk)
        except FileNotFoundError:
            return False
        archive.write(file, OBJECTS + path)
    return True


class Backup:
    def __init__(self, archive: zipfile.ZipFile, database: Connection) -> None:
        self._archive, self._database = archive, database
        if not (installation := read_installation(database)):
            raise zipfile.BadZipFile
        self._installation = installation
        self.paths = _object_paths(database) & _archived(archive)

    async def restore(
        self, connections: Connections, cluster: Cluster, target: Installation, objects: Objects | None
    ) -> None:
        """Write the objects, and then all rows in one transaction. A killed restore can be repeated."""
        if objects:
            objects.create_folder()
            for path in sorted(self.paths):
                await objects.write(path, self._read(path))
            await write_marker(objects, target.files_id)

        def replace_rows(connection: Connection) -> None:
            # This shuts out any dispatcher that is using the database.
            newest = self._database.scalar(select(func.max(tables.work.c.version))) or 0
            leases = tables.leases.c
            raised = {"epoch": leases.epoch + 1, "version": leases.version + newest}
            connection.execute(update(tables.leases).values(raised))
            unused = _object_paths(connection) | set(connection.scalars(select(tables.garbage.c.path)))
            for table in _CONTENT:
                connection.execute(delete(table))
            _copy_rows(self._database, connection, _CONTENT)
            # The calls that runs made after the backup are not in it, and would be made again.
            ended = {"failure": encode(_RESTORED), "holder": NOBODY, "epoch": tables.runs.c.epoch + (1 << 32)}
            connection.execute(update(tables.runs).values(ended))
            begin_change(connection)
            garbage.add_unused(connection, unused - self.paths)
            if objects:
                update_installation(connection, files_url=objects.url, has_files=True)
            if self._installation.cluster != cluster.name:
                _forget_other_log(connection)

        await connections.run(replace_rows, writes=True)

    async def _read(self, path: str) -> AsyncIterator[bytes]:
        with self._archive.open(OBJECTS + path) as content:
            while chunk := content.read(READ_BYTES):
                yield chunk


@contextlib.contextmanager
def open_backup(path: Path) -> Iterator[Backup]:
    """Open a backup, and bring its tables up to this release's version."""
    with contextlib.ExitStack() as stack:
        try:
            archive = stack.enter_context(zipfile.ZipFile(path))
            if archive.testzip():
                raise zipfile.BadZipFile
            file = Path(archive.extract(DATABASE, stack.enter_context(_scratch_file()).parent))
            migrate(database := stack.enter_context(_sqlite(file)))
            backup = Backup(archive, database)
        except (zipfile.BadZipFile, KeyError, zlib.error):
            raise UserError(f"{path} is not a backup from `tailrace backup`, or is damaged.") from None
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from None
        yield backup


def holds_data(connection: Connection) -> bool:
    main_tables = (tables.streams, tables.files, tables.batches, tables.teams, tables.conversations)
    return any(connection.execute(select(*table.primary_key).limit(1)).first() for table in main_tables)


def _forget_other_log(connection: Connection) -> None:
    """End the streams that were running in another Kafka, and forget how far its submissions had got."""
    streams, t = tables.streams, now_ms()
    work = tables.work.c
    waiting = set(connection.scalars(select(work.id).where(work.id.not_in(select(tables.claims.c.request)))))
    is_stream = streams.c.id.not_in(select(tables.runs.c.id))
    unfinished = connection.scalars(select(streams.c.id).where(streams.c.ended_ms.is_(None), is_stream))
    for page in pages([one for one in unfinished if one not in waiting]):
        ending = {"result": encode_runs([error_event(RECORDS_LOST, t)]), "ended_ms": int(t)}
        connection.execute(update(streams).where(streams.c.id.in_(page)).values(ending))
    connection.execute(delete(tables.progress))


def _copy_rows(source: Connection, target: Connection, wanted: list[Table]) -> None:
    for table in wanted:
        # A run's request may have its caller's credentials, and a restored run does not go on anyway.
        columns = [column for column in table.columns if column is not tables.runs.c.request]
        rows = source.execute(select(*columns).execution_options(yield_per=ROWS_AT_ONCE))
        for some in rows.mappings().partitions():
            target.execute(table.insert(), [dict(row) for row in some])


def _object_paths(connection: Connection) -> set[str]:
    return set(filter(None, connection.scalars(_PATHS)))


def _archived(archive: zipfile.ZipFile) -> set[str]:
    return {name.removeprefix(OBJECTS) for name in archive.namelist()}


@contextlib.contextmanager
def _scratch_file() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="tailrace-backup-") as folder:
        yield Path(folder, DATABASE)


@contextlib.contextmanager
def _sqlite(file: Path) -> Iterator[Connection]:
    engine = create_engine(URL.create("sqlite", database=str(file)))
    try:
        with engine.begin() as connection:
            connection.exec_driver_sql("PRAGMA synchronous = OFF")
            yield connection
    finally:
        engine.dispose()
