"""Files: their rows in the database, and their content in the file store."""

from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Select, delete, select

from tailrace_gateway.storage import garbage
from tailrace_gateway.storage.file_store import FileStore
from tailrace_gateway.storage.ids import as_cursor, is_id
from tailrace_runtime.clock import now_s
from tailrace_runtime.database.digests import owner_digest
from tailrace_runtime.database.statements import insert_new
from tailrace_runtime.database.tables import files
from tailrace_runtime.encoding.records import decode, encode, validate
from tailrace_schemas.records.storage import StoredFile

FILE_PREFIX = "file-"
LONGEST_LIFE_S = 30 * 86_400


class FileRow(NamedTuple):
    file: StoredFile
    owner: str
    path: str


def insert_file(connection: Connection, row: FileRow) -> None:
    listed = row.file.model_dump(include={"id", "purpose", "expires_at"})
    insert_new(connection, files, [row._asdict() | listed | {"file": encode(row.file)}])


def publish_file(connection: Connection, row: FileRow) -> None:
    garbage.publish(connection, row.path)
    insert_file(connection, row)


def read_files(connection: Connection, query: Select[Any]) -> list[FileRow]:
    rows = connection.execute(query)
    return [FileRow(validate(StoredFile, decode(row.file)), row.owner, row.path) for row in rows]


def delete_files(connection: Connection, which: ColumnElement[bool]) -> None:
    paths = list(connection.scalars(delete(files).where(which).returning(files.c.path)))
    garbage.add_unused(connection, paths)


class Files:
    """One API key's files."""

    def __init__(self, store: FileStore, key_name: str | None) -> None:
        store.check_usable()
        self._store, self._database, self._owner = store, store.database, owner_digest(key_name)

    async def publish(self, file: StoredFile, path: str) -> None:
        await self._database.write(publish_file, FileRow(file, self._owner, path))

    async def get(self, file_id: str) -> FileRow | None:
        if not is_id(file_id, FILE_PREFIX):
            return None
        found = await self._database.read(read_files, self._living().where(files.c.id == file_id))
        return found[0] if found else None

    async def page(
        self, after: str | None, limit: int, *, purpose: str | None, newest_first: bool
    ) -> list[StoredFile]:
        query = self._living().order_by(files.c.id.desc() if newest_first else files.c.id).limit(limit)
        if after:
            cursor = as_cursor(after)
            query = query.where(files.c.id < cursor if newest_first else files.c.id > cursor)
        if purpose is not None:
            query = query.where(files.c.purpose == as_cursor(purpose))
        return [row.file for row in await self._database.read(read_files, query)]

    async def delete(self, file_id: str) -> None:
        await self._database.write(delete_files, (files.c.id == file_id) & (files.c.owner == self._owner))
        await self._store.try_to_collect_garbage()

    def _living(self) -> Select[Any]:
        return select(files).where(files.c.owner == self._owner, files.c.expires_at > now_s())
