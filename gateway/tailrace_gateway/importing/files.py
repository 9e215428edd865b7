"""Makes a file store the cluster's own, and imports the listings that earlier releases kept in it.

files/OWNER/ID, batches/OWNER/ID, message-batches/OWNER/ID    each item's description
data/ID/NAME                                                  its content, state, results and streams
expiry/TIME-ID                                                when to remove it
"""

import contextlib
import logging
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import Any, ParamSpec, TypeVar

from pydantic import BaseModel
from sqlalchemy import Connection, delete, select, update

from tailrace_gateway.dispatch.completed import CompletedSet
from tailrace_gateway.errors import ApiError
from tailrace_gateway.importing.records import OldBatchStreams, OldCancellation, OldProgress
from tailrace_gateway.storage import garbage
from tailrace_gateway.storage.batches import BatchRow, insert_batch
from tailrace_gateway.storage.file_store import FileStore, write_marker
from tailrace_gateway.storage.files import FileRow, insert_file
from tailrace_gateway.storage.ids import is_id
from tailrace_gateway.storage.work import BATCH_LANES
from tailrace_runtime.clock import now_s
from tailrace_runtime.database.connection import Work
from tailrace_runtime.database.digests import digest
from tailrace_runtime.database.identity import update_installation
from tailrace_runtime.database.statements import insert_new, pages
from tailrace_runtime.database.tables import batch_lines, batches, installation, progress, streams, work
from tailrace_runtime.encoding.json_values import loads
from tailrace_runtime.encoding.records import BadRecord, decode, validate
from tailrace_runtime.errors import UserError
from tailrace_schemas.records.storage import BatchState, LineError, StoredBatch, StoredFile

log = logging.getLogger("tailrace.gateway")
M = TypeVar("M", bound=BaseModel)
P = ParamSpec("P")
_NOT_QUEUED = LineError(code="server_error", message="The queue had lost the batch.")


class _AlreadyOpen(Exception):
    """Another process has finished first. The files are in use, so old rows must not come back."""


async def open_store(store: FileStore, *, is_adopted: bool = False) -> None:
    """Import the store's listings, and write its marker. The first store that a cluster is given counts."""
    objects, database = store.objects, store.database
    objects.create_folder()
    listed_batches = [*await objects.paths("batches"), *await objects.paths("message-batches")]
    waiting = await database.read(_batches_to_find)
    if waiting and waiting.isdisjoint(map(_id_in, listed_batches)) and not is_adopted:
        raise UserError(
            f"The batch {min(waiting)} is in the queue, but not in the store at {objects.url}. "
            "Mount the store, or correct --files-url. "
            "To go on without the batch, run `tailrace adopt files`."
        )
    if (url := await database.write(_claim, objects.url)) == objects.url:
        with contextlib.suppress(_AlreadyOpen):
            await _Import(store).run(listed_batches)
    await database.refresh()
    if not database.installation.has_files:
        log.warning("Waiting for another process to open the file store at %s", url)
        raise ApiError(503, "The file store is being opened.")


def _batches_to_find(connection: Connection) -> set[str]:
    queued = select(work.c.id).where(work.c.lane.in_(BATCH_LANES))
    return set(connection.scalars(queued.where(work.c.id.not_in(select(batches.c.id)))))


def _claim(connection: Connection, url: str) -> str | None:
    connection.execute(update(installation).where(installation.c.files_url.is_(None)).values(files_url=url))
    return str(connection.scalar(select(installation.c.files_url)))


def _id_in(listing_path: str) -> str:
    return listing_path.rpartition("/")[2]


class _Import:
    def __init__(self, store: FileStore) -> None:
        self._objects, self._database = store.objects, store.database
        # The names of the objects under `data/`, by item id.
        self._names: defaultdict[str, set[str]] = defaultdict(set)
        # These objects are not needed once the import is complete.
        self._replaced: list[str] = []

    async def run(self, listed_batches: list[str]) -> None:
        listed_files, expiries = await self._objects.paths("files"), await self._objects.paths("expiry")
        for path in await self._objects.paths("data") if expiries or listed_batches else ():
            item_id, _, name = path.removeprefix("data/").partition("/")
            self._names[item_id].add(name)
        for path in listed_files:
            if is_id(_id_in(path), "file-") and (file := await self._load(path, StoredFile)):
                await self._write(insert_file, FileRow(file, path.split("/")[1], f"data/{file.id}/content"))
                self._note_imported(path, kept=["content"])
        for path in listed_batches:
            if is_id(_id_in(path), "") and (batch := await self._load(path, StoredBatch)):
                await self._import_batch(path, batch)
        for path in expiries:
            remove_at, _, item_id = _id_in(path).partition("-")
            if remove_at.isdecimal() and is_id(item_id, ""):
                # What is still here was never listed, or its listing cannot be read. It keeps its time.
                if left := [f"data/{item_id}/{name}" for name in self._names.pop(item_id, ())]:
                    await self._write(garbage.add_unused, left, int(remove_at))
                self._replaced.append(path)
        await write_marker(self._objects, self._database.installation.files_id)
        await self._write(self._finish)

    def _finish(self, connection: Connection) -> None:
        garbage.add_unused(connection, self._replaced)
        connection.execute(delete(progress).where(progress.c.source.in_(select(batches.c.id))))
        update_installation(connection, has_files=True)

    async def _import_batch(self, path: str, batch: StoredBatch) -> None:
        folder, names = f"data/{batch.id}/", self._names[batch.id]
        cancellation = await self._load(folder + "cancellation", OldCancellation)
        cancelled_at = cancellation.at if cancellation else None
        has_ended, input_path, results_path = True, None, None
        if state := await self._load(folder + "end", BatchState):
            results_path = folder + "results" if "results" in names else None
        elif state := await self._import_progress(batch):
            has_ended = False
            input_path = folder + "work-input" if "work-input" in names else None
        else:
            state = BatchState(times={"failed": now_s()}, errors=[_NOT_QUEUED])
        row = BatchRow(batch, state, path.split("/")[1], has_ended, cancelled_at, input_path, results_path)
        for name in sorted(names):
            if name.startswith("streams-") and (listed := await self._load(folder + name, OldBatchStreams)):
                await self._write(_note_batch_of, listed.ids, batch.id)
        await self._write(insert_batch, row)
        self._note_imported(path, kept=[_id_in(one) for one in (input_path, results_path) if one])

    async def _import_progress(self, batch: StoredBatch) -> BatchState | None:
        """Import an unfinished batch's results so far. Return its state, or None if it is not queued."""

        def read(connection: Connection) -> tuple[Any, Any]:
            saved = connection.scalar(select(progress.c.progress).where(progress.c.source == batch.id))
            return connection.scalar(select(work.c.id).where(work.c.id == batch.id)), saved

        is_queued, saved = await self._database.read(read)
        if not (is_queued and saved):
            return BatchState() if is_queued else None
        old = validate(OldProgress, decode(saved))
        total, done = old.counts.get("total", 0), CompletedSet(old)
        numbers = [number for number in range(total) if number in done]
        if sum([len(lines) async for lines in self._saved_lines(batch, old)]) != len(numbers):
            log.warning("The batch %s has lost some of its results, so all its lines run again", batch.id)
            return BatchState()
        # A result does not say which line it answers. That only decides the order of the results.
        unused = iter(numbers)
        async for lines in self._saved_lines(batch, old):
            rows = [{"batch_id": batch.id, "number": next(unused), **line} for line in lines]
            await self._write(insert_new, batch_lines, rows)
        return BatchState(times=old.times, counts=old.counts)

    async def _saved_lines(self, batch: StoredBatch, old: OldProgress) -> AsyncIterator[list[dict[str, Any]]]:
        for part in old.parts:
            with contextlib.suppress(FileNotFoundError, ValueError):
                lines = (await self._objects.read_whole(f"data/{batch.id}/work-{part}")).split(b"\n")[:-1]
                is_error = part.startswith("error")
                yield [
                    {"is_error": is_error, "custom_id": digest(loads(line)["custom_id"]), "result": line}
                    for line in lines
                ]

    def _note_imported(self, listing_path: str, kept: list[str]) -> None:
        item_id = _id_in(listing_path)
        unused = [name for name in self._names.pop(item_id, ()) if name not in kept]
        self._replaced += [listing_path, *(f"data/{item_id}/{name}" for name in unused)]

    async def _load(self, path: str, model: type[M]) -> M | None:
        try:
            return validate(model, decode(await self._objects.read_whole(path)))
        except FileNotFoundError:
            return None
        except BadRecord as error:
            log.warning("Not importing %s from the file store: %s", path, error)
            return None

    async def _write(self, change: Work[P, None], /, *args: P.args, **kwargs: P.kwargs) -> None:
        def unless_open(connection: Connection) -> None:
            if connection.scalar(select(installation.c.has_files).with_for_update()):
                raise _AlreadyOpen
            change(connection, *args, **kwargs)

        await self._database.write(unless_open)


def _note_batch_of(connection: Connection, ids: list[str], batch_id: str) -> None:
    for page in pages(ids):
        connection.execute(update(streams).where(streams.c.id.in_(page)).values(batch_id=batch_id))
