"""Batches, of OpenAI's kind or of Anthropic's."""

from typing import Any, Literal, NamedTuple, TypeAlias

from sqlalchemy import Connection, Select, delete, select, update

from tailrace_gateway.storage import garbage
from tailrace_gateway.storage.file_store import FileStore, folder_of
from tailrace_gateway.storage.files import delete_files
from tailrace_gateway.storage.idempotency import claim_key, forget_requests
from tailrace_gateway.storage.ids import as_cursor, is_id
from tailrace_gateway.storage.stream_store import delete_streams
from tailrace_gateway.storage.work import add_work, batch_lane, cancel_work, end_lease
from tailrace_gateway.types import IdempotencyKey
from tailrace_runtime.clock import now_s
from tailrace_runtime.database.database import Database
from tailrace_runtime.database.digests import owner_digest
from tailrace_runtime.database.queries import all_values
from tailrace_runtime.database.statements import PAGE_ROWS, insert_new
from tailrace_runtime.database.tables import batch_lines, batches, claims, files, streams, work
from tailrace_runtime.encoding.records import decode, encode, validate
from tailrace_schemas.records.queue import QueueEntry
from tailrace_schemas.records.storage import BatchState, StoredBatch

Api: TypeAlias = Literal["openai", "anthropic"]
PREFIXES: dict[Api, str] = {"openai": "batch_", "anthropic": "msgbatch_"}


class BatchRow(NamedTuple):
    batch: StoredBatch
    state: BatchState
    owner: str
    has_ended: bool = False
    cancelled_at: int | None = None
    input_path: str | None = None
    results_path: str | None = None

    @property
    def outcomes(self) -> dict[str, int]:
        """Count the lines that have ended, by how they ended."""
        kinds = ("succeeded", "errored", "canceled", "expired")
        return {kind: self.state.counts.get(kind, 0) for kind in kinds}

    @property
    def result_file_ids(self) -> list[str]:
        return list(filter(None, (self.state.output_file_id, self.state.error_file_id)))


def insert_batch(connection: Connection, row: BatchRow) -> None:
    batch = row.batch
    listed = {"id": batch.id, "api": batch.api, "expires_at": batch.kept_until}
    encoded = {"batch": encode(batch), "state": encode(row.state)}
    insert_new(connection, batches, [row._asdict() | listed | encoded])


def read_batches(connection: Connection, query: Select[Any]) -> list[BatchRow]:
    return [
        BatchRow(
            validate(StoredBatch, decode(row.batch)),
            validate(BatchState, decode(row.state)),
            *(getattr(row, name) for name in BatchRow._fields[2:]),
        )
        for row in connection.execute(query)
    ]


def read_batch(connection: Connection, batch_id: str) -> BatchRow | None:
    return next(iter(read_batches(connection, select(batches).where(batches.c.id == batch_id))), None)


def update_batch(connection: Connection, batch_id: str, **values: Any) -> None:
    connection.execute(update(batches).where(batches.c.id == batch_id).values(**values))


def cancel_batch(connection: Connection, row: BatchRow) -> BatchRow:
    """Cancel a batch, unless it has ended, is finalizing or is already cancelled."""
    batch_id = row.batch.id
    cancel_work(connection, batch_lane(batch_id), batch_id)
    latest = read_batch(connection, batch_id) or row
    if latest.has_ended or latest.cancelled_at or "finalizing" in latest.state.times:
        return latest
    update_batch(connection, batch_id, cancelled_at=(at := now_s()))
    return latest._replace(cancelled_at=at)


async def delete_batch(database: Database, batch_id: str, *, with_output: bool = True) -> list[str]:
    """Stop and delete a batch. Return the ids of the streams that it had claimed, which may still run.

    `with_output` deletes its streams and result files too. Its own row goes last, so this can be repeated.
    """
    claimed = await database.write(_stop, batch_id)
    while with_output and await database.write(_delete_some_streams, batch_id):
        pass
    while await database.write(_delete_some_lines, batch_id):
        pass
    await database.write(_delete_row, batch_id, with_output)
    return claimed


def _stop(connection: Connection, batch_id: str) -> list[str]:
    if connection.scalar(select(work.c.id).where(work.c.id == batch_id)):
        end_lease(connection, batch_lane(batch_id))
        connection.execute(delete(work).where(work.c.id == batch_id))
    garbage.discard_pending(connection, folder_of(batch_id))
    is_its_line = claims.c.request.startswith(f"{batch_id}/", autoescape=True)
    claimed = list(connection.scalars(delete(claims).where(is_its_line).returning(claims.c.stream_id)))
    delete_streams(connection, claimed)
    return claimed


def _delete_some_streams(connection: Connection, batch_id: str) -> bool:
    ids = all_values(connection, select(streams.c.id).where(streams.c.batch_id == batch_id).limit(PAGE_ROWS))
    delete_streams(connection, ids)
    return bool(ids)


def _delete_some_lines(connection: Connection, batch_id: str) -> bool:
    is_its = batch_lines.c.batch_id == batch_id
    some = select(batch_lines.c.number).where(is_its).limit(PAGE_ROWS)
    removal = delete(batch_lines).where(is_its, batch_lines.c.number.in_(some))
    return bool(connection.execute(removal).rowcount)


def _delete_row(connection: Connection, batch_id: str, with_output: bool) -> None:
    if row := read_batch(connection, batch_id):
        garbage.add_unused(connection, [row.input_path, row.results_path])
        delete_files(connection, files.c.id.in_(row.result_file_ids if with_output else []))
        connection.execute(delete(batches).where(batches.c.id == batch_id))
        forget_requests(connection, [batch_id])


class Batches:
    """One API key's batches of one kind."""

    def __init__(self, store: FileStore, key_name: str | None, api: Api) -> None:
        store.check_usable()
        self._store, self._database, self._owner = store, store.database, owner_digest(key_name)
        self._api, self.prefix = api, PREFIXES[api]

    async def add(
        self, batch: StoredBatch, entry: QueueEntry, input_path: str | None, key: IdempotencyKey | None
    ) -> BatchRow:
        """Store a batch, and queue it."""
        row = BatchRow(batch, BatchState(), self._owner, input_path=input_path)

        def add(connection: Connection) -> None:
            if key:
                claim_key(connection, key, batch.id, owns_answer=False)
            add_work(connection, [entry])
            if input_path:
                garbage.publish(connection, input_path)
            insert_batch(connection, row)

        await self._database.write(add)
        return row

    async def get(self, batch_id: str) -> BatchRow | None:
        if not is_id(batch_id, self.prefix):
            return None
        found = await self._database.read(read_batches, self._living().where(batches.c.id == batch_id))
        return found[0] if found else None

    async def older_than(self, batch_id: str | None, limit: int) -> list[BatchRow]:
        """Return the batches before this one, or the latest ones. The newest comes first."""
        query = self._living().where(batches.c.id < as_cursor(batch_id)) if batch_id else self._living()
        return await self._database.read(read_batches, query.order_by(batches.c.id.desc()).limit(limit))

    async def newer_than(self, batch_id: str, limit: int) -> list[BatchRow]:
        """Return the batches after this one. The oldest comes first."""
        query = self._living().where(batches.c.id > as_cursor(batch_id))
        return await self._database.read(read_batches, query.order_by(batches.c.id).limit(limit))

    async def cancel(self, row: BatchRow) -> BatchRow:
        return await self._database.write(cancel_batch, row)

    async def delete(self, batch_id: str) -> None:
        await delete_batch(self._database, batch_id)
        await self._store.try_to_collect_garbage()

    def _living(self) -> Select[Any]:
        is_own = (batches.c.owner == self._owner) & (batches.c.api == self._api)
        return select(batches).where(is_own, batches.c.expires_at > now_s())
