"""A running batch's results. They wait in the database, and become files when the batch ends."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator
from typing import Any

from sqlalchemy import Connection, delete, func, select, update

from tailrace_gateway.dispatch.answers import Answer, anthropic_line, openai_line
from tailrace_gateway.dispatch.lease import Lease
from tailrace_gateway.dispatch.runner import Label
from tailrace_gateway.retries import retry_forever
from tailrace_gateway.storage import garbage
from tailrace_gateway.storage.batches import BatchRow, read_batch, update_batch
from tailrace_gateway.storage.file_store import FileStore
from tailrace_gateway.storage.files import FILE_PREFIX, FileRow, publish_file
from tailrace_gateway.storage.ids import new_id
from tailrace_runtime.clock import now_s
from tailrace_runtime.database.digests import as_column, digest
from tailrace_runtime.database.queries import all_rows, all_values
from tailrace_runtime.database.statements import PAGE_ROWS, insert_new
from tailrace_runtime.database.tables import batch_lines
from tailrace_runtime.encoding.records import encode
from tailrace_schemas.records.storage import BatchState, LineError, StoredFile

SAVE_INTERVAL_S = 0.5
# One transaction handles about this much of the results.
PAGE_BYTES = 2 << 20
_LINE = batch_lines.c


class BatchOutput:
    def __init__(self, store: FileStore, lease: Lease, row: BatchRow) -> None:
        self._store, self._database, self._lease = store, store.database, lease
        self._batch, self._owner = row.batch, row.owner
        self._is_its_line = _LINE.batch_id == row.batch.id
        # These three run ahead of what is saved.
        self.done: set[int] = set()
        self.counts, self.times = Counter(row.state.counts), dict(row.state.times)
        self._unsaved: list[dict[str, Any]] = []
        self._unsaved_bytes = 0
        self._saving = asyncio.Lock()
        self._latest_state = b""

    async def load(self) -> None:
        query = select(_LINE.number).where(self._is_its_line)
        self.done = set(await retry_forever(self._database.read, all_values, query))

    def reach(self, status: str) -> None:
        self.times.setdefault(status, now_s())

    async def add(self, number: int, label: Label, answer: Answer) -> None:
        """Add a line's answer. This blocks while the database is slow, so that no more work is started."""
        batch, custom_id = self._batch, label.custom_id or ""
        if batch.api == "anthropic":
            line = anthropic_line(custom_id, answer)
        else:
            line = openai_line(f"{batch.id}/{number}", custom_id, batch.endpoint, answer)
        row = {
            "batch_id": batch.id,
            "number": number,
            "is_error": batch.api == "openai" and answer.kind != "succeeded",
            "custom_id": digest(custom_id),
            "users": as_column(label.users) or None,
            "result": line,
        }
        self._unsaved.append(row)
        self._unsaved_bytes += len(line)
        self.done.add(number)
        self.counts.update({answer.kind: 1, **answer.usage})
        if self._is_full:
            async with self._saving:
                if self._is_full:
                    await self._save()

    async def keep_saving(self) -> None:
        while True:
            await asyncio.sleep(SAVE_INTERVAL_S)
            if self._unsaved:
                await self.save()

    async def save(self) -> None:
        async with self._saving:
            await self._save()

    async def end(self, status: str, errors: list[LineError]) -> None:
        """Write the result files and end the batch, after the last `save`. A failed batch has no files."""
        batch, saved = self._batch, await self._database.read(read_batch, self._batch.id)
        if saved is None or saved.has_ended:
            return
        state = BatchState(times=self.times | {status: now_s()}, errors=errors)
        files: list[FileRow] = []
        results_path, self._latest_state = None, b""
        async with contextlib.AsyncExitStack() as pending:
            if not errors:
                state.counts = dict(self.counts)
                if batch.api == "anthropic":
                    results_path = await pending.enter_async_context(self._store.new_object(batch.id))
                    pages = await self._pages(_LINE.is_error.is_(False))
                    await self._store.write(results_path, self._content(pages))
                else:
                    state.output_file_id = await self._write_file("output", pending, files)
                    state.error_file_id = await self._write_file("error", pending, files)

            def end(connection: Connection) -> None:
                for file in files:
                    publish_file(connection, file)
                if results_path:
                    garbage.publish(connection, results_path)
                garbage.add_unused(connection, [saved.input_path])
                paths = {"input_path": None, "results_path": results_path}
                update_batch(connection, batch.id, state=encode(state), has_ended=True, **paths)

            await self._lease.finish(list(self._lease.claimed(batch.id).values()), end)

    async def clear(self) -> None:
        """Remove the results from the database, once the batch has ended. Keep which lines are whose."""

        def clear(connection: Connection, numbers: list[int]) -> None:
            in_page = self._is_its_line & _LINE.number.in_(numbers)
            connection.execute(delete(batch_lines).where(in_page, _LINE.users.is_(None)))
            connection.execute(update(batch_lines).where(in_page).values(result=None))

        for numbers in await retry_forever(self._pages):
            await self._lease.write(clear, numbers)

    @property
    def _is_full(self) -> bool:
        return self._unsaved_bytes > PAGE_BYTES or len(self._unsaved) > 10 * PAGE_ROWS

    async def _save(self) -> None:
        """Nothing changes here until the database has the lines, so cancelling is always safe."""
        rows, size = list(self._unsaved), self._unsaved_bytes
        state = self._latest_state = encode(BatchState(times=self.times, counts=self.counts))

        def save(connection: Connection) -> None:
            update_batch(connection, self._batch.id, state=state)
            if state is not self._latest_state:
                raise RuntimeError("This save was cancelled, and must not overwrite a later one.")
            insert_new(connection, batch_lines, rows)

        await self._lease.finish([f"{self._batch.id}/{row['number']}" for row in rows], save)
        del self._unsaved[: len(rows)]
        self._unsaved_bytes -= size

    async def _write_file(
        self, kind: str, pending: contextlib.AsyncExitStack, files: list[FileRow]
    ) -> str | None:
        """Write the lines of one kind, if there are any. Add their file to `files`, and return its id."""
        if not (pages := await self._pages(_LINE.is_error.is_(kind == "error"))):
            return None
        batch, created = self._batch, self.times["finalizing"]
        path = await pending.enter_async_context(self._store.new_object(batch.id))
        file = StoredFile(
            id=new_id(FILE_PREFIX),
            bytes=await self._store.write(path, self._content(pages)),
            filename=f"{batch.id}_{kind}.jsonl",
            purpose="batch_output",
            created_at=created,
            expires_at=created + batch.output_lifetime_s,
        )
        files.append(FileRow(file, self._owner, path))
        return file.id

    async def _pages(self, *conditions: Any) -> list[list[int]]:
        """Return the numbers of the lines that have results, in groups that one transaction can handle."""
        sizes = select(_LINE.number, func.length(_LINE.result)).order_by(_LINE.number)
        query = sizes.where(self._is_its_line, _LINE.result.is_not(None), *conditions)
        pages: list[list[int]] = []
        page_bytes = 0
        for number, size in await self._database.read(all_rows, query):
            if not pages or page_bytes > PAGE_BYTES or len(pages[-1]) == PAGE_ROWS:
                pages.append([])
                page_bytes = 0
            pages[-1].append(number)
            page_bytes += size
        return pages

    async def _content(self, pages: list[list[int]]) -> AsyncIterator[bytes]:
        results = select(_LINE.result).where(self._is_its_line).order_by(_LINE.number)

        def read(connection: Connection, numbers: list[int]) -> bytes:
            query = results.where(_LINE.number.in_(numbers))
            return b"".join(line + b"\n" for line in connection.scalars(query) if line)

        for numbers in pages:
            yield await self._database.read(read, numbers)
