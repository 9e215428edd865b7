"""Takes erased users' lines out of files and batches, and keeps everyone else's."""

import contextlib
import secrets
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from sqlalchemy import Connection, delete, select, update

from tailrace_gateway.dispatch.batch_input import text_lines
from tailrace_gateway.erasing.targets import Targets
from tailrace_gateway.storage import garbage
from tailrace_gateway.storage.batches import BatchRow, read_batch, update_batch
from tailrace_gateway.storage.file_store import FileStore, folder_of
from tailrace_gateway.storage.files import FileRow, read_files
from tailrace_gateway.storage.work import batch_lane, end_lease
from tailrace_runtime.database.digests import digest, users_in
from tailrace_runtime.database.queries import all_rows, all_values
from tailrace_runtime.database.statements import insert_new, pages
from tailrace_runtime.database.tables import batch_lines, batches, claims, files
from tailrace_runtime.encoding.json_values import dumps, loads
from tailrace_runtime.encoding.records import encode
from tailrace_runtime.encoding.text import as_utf8
from tailrace_schemas.api.batches import MAX_MESSAGE_BATCH_BYTES

_LINE = batch_lines.c
_UNREADABLE = (ValueError, LookupError, TypeError, AttributeError)


class _Changed(Exception):
    """The file or batch has changed since it was read."""


@dataclass
class _Found:
    """The lines of one object that must go, by number, each with the digest of its `custom_id`."""

    lines: dict[int, str] = field(default_factory=dict)
    total: int = 0


class LineEraser:
    def __init__(
        self, store: FileStore, targets: Targets, streams: dict[str, str | None], *, is_dry: bool
    ) -> None:
        """`streams` has the erased streams, each with its batch. Their results go too."""
        self._store, self._database, self._targets = store, store.database, targets
        self._streams, self._batches_of_streams, self._is_dry = streams, set(streams.values()), is_dry
        # The files and batches that have lost lines, and those that hold nothing else and should be deleted.
        self.changed: set[str] = set()
        self.emptied: set[str] = set()
        # The streams that a dispatcher had claimed for erased lines.
        self.claimed: set[str] = set()

    async def run(self) -> None:
        """Batches go first, since an input file may be all that says which of their results are whose."""
        targets = self._targets
        query = select(batches.c.id, batches.c.has_ended).where(targets.has_owner(batches))
        wanted = {
            batch_id: has_ended
            for batch_id, has_ended in await self._database.read(all_rows, query)
            if batch_id in self._batches_of_streams or (targets.users and targets.is_old_enough(batch_id))
        }
        for batch_id in wanted:
            await self._until_unchanged(self._erase_from_batch, batch_id)
        inputs = select(files).where(targets.has_owner(files), files.c.purpose == "batch")
        for row in await self._database.read(read_files, inputs) if targets.users else ():
            if targets.is_old_enough(row.file.id):
                await self._until_unchanged(self._erase_from_input, row.file.id)
        # A batch that had no copy of its input yet may have made one from the old file.
        for batch_id in (batch_id for batch_id, has_ended in wanted.items() if not has_ended):
            await self._until_unchanged(self._erase_from_batch, batch_id)

    async def _until_unchanged(self, erase: Callable[[str], Any], item_id: str) -> None:
        while True:
            with contextlib.suppress(_Changed):
                await erase(item_id)
                return

    async def _erase_from_input(self, file_id: str) -> None:
        for row in await self._files([file_id]):
            found = await self._find(row.path, self._is_users_request)
            if found.lines and self._note(file_id, is_emptied=len(found.lines) == found.total):
                await self._rewrite_file(row, found)

    async def _erase_from_batch(self, batch_id: str) -> None:
        if not (row := await self._database.read(read_batch, batch_id)):
            return
        source, requests = row.input_path, _Found()
        if not source and (inputs := await self._files([row.batch.input_file_id or ""])):
            source = inputs[0].path
        if source and self._targets.users:
            requests = await self._find(source, self._is_users_request)
        query = select(_LINE.custom_id).where(_LINE.batch_id == batch_id, self._targets.has_user(batch_lines))
        names = {*requests.lines.values(), *await self._database.read(all_values, query)}
        if names and len(names) >= (row.state.counts.get("total") or requests.total):
            self._note(batch_id, is_emptied=True)
            return
        is_erased = partial(self._is_erased_result, names)
        if names or batch_id in self._batches_of_streams:
            for output in await self._files(row.result_file_ids):
                if (found := await self._find(output.path, is_erased)).lines and self._note(output.file.id):
                    await self._rewrite_file(output, found)
        elif row.has_ended or row.input_path:
            return
        if names:
            self._note(batch_id)
        if not self._is_dry:
            await self._rewrite_batch(row, requests if row.input_path else _Found(), names, is_erased)

    async def _rewrite_batch(
        self, row: BatchRow, requests: _Found, names: set[str], is_erased: Callable[[Any], bool]
    ) -> None:
        batch_id, paths = row.batch.id, {}
        results = await self._find(row.results_path, is_erased) if row.results_path else _Found()
        async with contextlib.AsyncExitStack() as pending:
            for column, found in (("input_path", requests), ("results_path", results)):
                if found.lines:
                    self.changed.add(batch_id)
                    paths[column] = await pending.enter_async_context(self._store.new_object(batch_id))
                    kept = self._without(getattr(row, column), found, keeps_numbers=column == "input_path")
                    await self._store.write(paths[column], kept)

            def save(connection: Connection) -> list[str]:
                if not row.has_ended:
                    end_lease(connection, batch_lane(batch_id))
                latest = read_batch(connection, batch_id)
                if latest is None or latest._replace(state=row.state) != row:
                    raise _Changed
                for column, path in paths.items():
                    garbage.publish(connection, path)
                    garbage.add_unused(connection, [getattr(row, column)])
                    update_batch(connection, batch_id, **{column: path})
                garbage.discard_pending(connection, folder_of(batch_id))
                _clear_results(connection, batch_id, names, is_erased)
                return _skip_lines(connection, latest, list(requests.lines))

            self.claimed.update(await self._database.write(save))

    async def _rewrite_file(self, row: FileRow, found: _Found) -> None:
        async with self._store.new_object(row.file.id) as path:
            size = await self._store.write(path, self._without(row.path, found))
            file = row.file.model_copy(update={"bytes": size})

            def save(connection: Connection) -> None:
                same = update(files).where(files.c.id == file.id, files.c.path == row.path)
                if not connection.execute(same.values(path=path, file=encode(file))).rowcount:
                    raise _Changed
                garbage.publish(connection, path)
                garbage.add_unused(connection, [row.path])

            await self._database.write(save)

    def _note(self, item_id: str, *, is_emptied: bool = False) -> bool:
        """Note that an item loses lines, and return whether it is to be written anew."""
        (self.emptied if is_emptied else self.changed).add(item_id)
        return not (is_emptied or self._is_dry)

    async def _files(self, ids: list[str]) -> list[FileRow]:
        return await self._database.read(read_files, select(files).where(files.c.id.in_(ids)))

    async def _lines(self, path: str) -> AsyncIterator[bytes]:
        async for lines in text_lines(as_utf8(self._store.read(path)), MAX_MESSAGE_BATCH_BYTES):
            for line in lines:
                yield line.text or b""

    async def _find(self, path: str, is_wanted: Callable[[Any], bool]) -> _Found:
        found = _Found()
        with contextlib.suppress(FileNotFoundError, UnicodeError):
            async for line in self._lines(path):
                with contextlib.suppress(*_UNREADABLE):
                    if is_wanted(fields := loads(line)):
                        found.lines[found.total] = digest(str(fields.get("custom_id")))
                found.total += 1
        return found

    async def _without(self, path: str, found: _Found, keeps_numbers: bool = False) -> AsyncIterator[bytes]:
        """Yield the other lines. A running batch knows its lines by number, so it gets placeholders."""
        number = 0
        try:
            async for line in self._lines(path):
                if number not in found.lines:
                    yield line + b"\n"
                elif keeps_numbers:
                    yield dumps({"custom_id": f"erased-{secrets.token_hex(12)}"}) + b"\n"
                number += 1
        except FileNotFoundError:
            raise _Changed from None

    def _is_users_request(self, line: Any) -> bool:
        return not self._targets.users.isdisjoint(users_in(line["body"]))

    def _is_erased_result(self, names: set[str], line: Any) -> bool:
        result = line.get("response") or line.get("result") or {}
        message, error = result.get("message") or {}, result.get("error") or result
        stream_id = message.get("id") or error.get("request_id")
        return digest(line["custom_id"]) in names or stream_id in self._streams


def _clear_results(
    connection: Connection, batch_id: str, names: set[str], is_erased: Callable[[Any], bool]
) -> None:
    """Remove results that are still in the database. Their lines stay done."""
    is_its = _LINE.batch_id == batch_id
    query = select(_LINE.number, _LINE.custom_id, _LINE.result).where(is_its)
    rows = connection.execute(query.execution_options(yield_per=100))
    numbers = [
        row.number for row in rows if row.custom_id in names or (row.result and is_erased(loads(row.result)))
    ]
    clearing = update(batch_lines).where(is_its).values(custom_id=None, users=None, result=None)
    for page in pages(numbers):
        connection.execute(clearing.where(_LINE.number.in_(page)))


def _skip_lines(connection: Connection, row: BatchRow, numbers: list[int]) -> list[str]:
    """Count lines of a running batch as failed, with no result. Return the streams claimed for them."""
    batch_id, claimed = row.batch.id, list[str]()
    saved = select(_LINE.number).where(_LINE.batch_id == batch_id)
    done = set(connection.scalars(saved)) if numbers else set()
    for page in pages(number for number in numbers if number not in done):
        skipped = [{"batch_id": batch_id, "number": one, "is_error": True} for one in page]
        insert_new(connection, batch_lines, skipped)
        its_claims = delete(claims).where(claims.c.request.in_([f"{batch_id}/{one}" for one in page]))
        claimed += connection.scalars(its_claims.returning(claims.c.stream_id))
        row.state.counts["errored"] = row.state.counts.get("errored", 0) + len(page)
        update_batch(connection, batch_id, state=encode(row.state))
    return claimed
