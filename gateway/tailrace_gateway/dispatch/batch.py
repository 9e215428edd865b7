"""Runs one batch to its end, resuming from the progress that a previous dispatcher saved."""

import asyncio
import logging
from functools import partial

from sqlalchemy import Connection

from tailrace_gateway.dispatch.answers import Answer
from tailrace_gateway.dispatch.batch_input import Index, text_lines
from tailrace_gateway.dispatch.batch_output import BatchOutput
from tailrace_gateway.dispatch.context import DispatchContext
from tailrace_gateway.dispatch.launcher import caller_of
from tailrace_gateway.dispatch.lease import Lease
from tailrace_gateway.dispatch.limiter import Permit
from tailrace_gateway.dispatch.lines import read_line
from tailrace_gateway.dispatch.runner import Label, QueuedRequest, answer_of
from tailrace_gateway.offload import offload, set_current_key
from tailrace_gateway.retries import first_of, retry_forever
from tailrace_gateway.storage import garbage
from tailrace_gateway.storage.batches import BatchRow, read_batch, update_batch
from tailrace_gateway.storage.files import Files
from tailrace_runtime.clock import now_ms
from tailrace_runtime.database.digests import users_in
from tailrace_runtime.encoding.text import as_utf8
from tailrace_schemas.api.batches import MAX_LINES, MAX_MESSAGE_REQUESTS
from tailrace_schemas.records.queue import QueueEntry
from tailrace_schemas.records.storage import LineError

log = logging.getLogger("tailrace.dispatcher")
POLL_INTERVAL_S = 0.25
_GONE = LineError(code="file_not_found", message="The batch's input was deleted or lost before it ended.")
_NOT_TEXT = LineError(code="invalid_json_line", message="The file is neither UTF-8 nor UTF-16 text.")


async def run_batch(context: DispatchContext, lease: Lease, entry: QueueEntry) -> None:
    set_current_key(entry.key_name)
    if row := await retry_forever(context.database.read, read_batch, entry.id):
        output = BatchOutput(context.store, lease, row)
        if not row.has_ended:
            await _Batch(context, lease, entry, row, output).run()
            fields = {"batch_id": entry.id, "key_name": entry.key_name, **output.counts}
            log.info("Batch ended", extra={"fields": fields})
        await output.clear()
    await lease.close_entry(entry.id)
    await context.store.try_to_collect_garbage()


class _Batch:
    def __init__(
        self, context: DispatchContext, lease: Lease, entry: QueueEntry, row: BatchRow, output: BatchOutput
    ) -> None:
        self._context, self._lease, self._entry, self._batch = context, lease, entry, row.batch
        self._store, self._max_bytes = context.store, context.transport.settings.max_body_bytes
        self._caller, self._input, self._output = caller_of(entry), row.input_path or "", output
        self._index: Index | None = None

    async def run(self) -> None:
        output, errors = self._output, []
        await output.load()
        try:
            if "in_progress" not in output.times:
                errors = await self._check()
            if not errors and "finalizing" not in output.times:
                await self._answer_all()
        except* FileNotFoundError:
            errors = [_GONE]
        await retry_forever(output.end, "failed" if errors else self._last_status(), errors)

    def _last_status(self) -> str:
        if "cancelling" in self._output.times:
            return "cancelled"
        return "expired" if self._output.counts["expired"] else "completed"

    async def _check(self) -> list[LineError]:
        try:
            async with self._context.read_slot(self._entry.key_name):
                self._input = await retry_forever(self._copy_input)
        except UnicodeError:
            return [_NOT_TEXT]
        index = await retry_forever(self._read_index)
        if not index.errors:
            self._output.counts["total"] = len(index.starts)
            self._output.reach("in_progress")
            await self._output.save()
            # A batch that must wait for the key's other batches drops its index, and rebuilds it later.
            self._index = None if self._context.running_batches[self._entry.key_name].locked() else index
        return index.errors

    async def _copy_input(self) -> str:
        """Return the path of the batch's own copy of its requests, which outlives the input file."""
        batch, store = self._batch, self._store
        if (row := await store.database.read(read_batch, batch.id)) and row.input_path:
            return row.input_path
        if not (source := await Files(store, self._entry.key_name).get(batch.input_file_id or "")):
            raise FileNotFoundError
        async with store.new_object(batch.id) as path:

            def publish(connection: Connection) -> None:
                garbage.publish(connection, path)
                update_batch(connection, batch.id, input_path=path)

            await store.write(path, as_utf8(store.read(source.path)))
            await self._lease.write(publish)
        return path

    async def _read_index(self) -> Index:
        max_lines = MAX_LINES if self._batch.api == "openai" else MAX_MESSAGE_REQUESTS
        index = Index(max_lines, self._max_bytes, partial(self._context.backlog_key, caller=self._caller))
        async with self._context.read_slot(self._entry.key_name):
            await index.build(self._store, self._input)
        return index

    async def _answer_all(self) -> None:
        output = self._output
        if not self._must_stop:
            await first_of(self._work(), self._until_must_stop(), output.keep_saving())
        if self._is_cancelled:
            output.reach("cancelling")
        if len(output.done) < output.counts["total"]:
            await retry_forever(self._answer_the_rest, await self._cancel_streams())
        output.reach("finalizing")
        await output.save()

    @property
    def _is_cancelled(self) -> bool:
        latest = self._lease.entries.get(self._entry.id, self._entry)
        return "cancelling" in self._output.times or latest.cancelled

    @property
    def _must_stop(self) -> bool:
        return self._is_cancelled or now_ms() >= self._entry.expires

    async def _until_must_stop(self) -> None:
        while not self._must_stop:
            await asyncio.sleep(POLL_INTERVAL_S)

    async def _work(self) -> None:
        context, key_name = self._context, self._entry.key_name
        async with context.running_batches[key_name]:
            index = self._index or await retry_forever(self._read_index)
            claimed = self._lease.claimed(self._batch.id)
            async with context.backlog(key_name, partial(self._answer, index)) as backlog:
                for model, numbers in index.by_model.items():
                    for number in numbers:
                        if number not in self._output.done:
                            (backlog.add_now if number in claimed else backlog.add)(model, number)

    async def _answer(self, index: Index, number: int, permit: Permit) -> None:
        start, size = index.starts[number], index.sizes[number]
        request = QueuedRequest(
            name=f"{self._batch.id}/{number}",
            caller=self._caller,
            size=size,
            load=partial(retry_forever, self._store.read_range, self._input, start, start + size),
            endpoint=self._batch.endpoint,
            batch_id=self._batch.id,
            expires_ms=self._entry.expires,
        )
        label, answer = await self._context.runner.answer(self._lease, request, permit)
        await self._output.add(number, label, answer)

    async def _cancel_streams(self) -> dict[int, str]:
        """Cancel the claimed streams, and return the ids of those that had finished, by line number."""
        finished = {}

        async def cancel(number: int, stream_id: str) -> None:
            await self._context.stored_streams.cancel_claimed(stream_id)
            stored = await self._context.stored_streams.collect(stream_id, self._caller)
            if stored and stored.last and not stored.last.is_error:
                finished[number] = stream_id

        async with asyncio.TaskGroup() as tasks:
            for number, name in self._lease.claimed(self._batch.id).items():
                for stream_id in self._lease.claims[name] if number not in self._output.done else ():
                    tasks.create_task(cancel(number, stream_id))
        return finished

    async def _answer_the_rest(self, finished: dict[int, str]) -> None:
        """Answer the remaining lines of a cancelled or expired batch. A finished stream keeps its answer."""
        not_run = Answer("canceled" if self._is_cancelled else "expired")
        number = 0
        async with self._context.read_slot(self._entry.key_name):
            async for lines in text_lines(self._store.read(self._input), self._max_bytes):
                for line in lines:
                    if number not in self._output.done and line.text:
                        parsed = await offload(len(line.text), read_line, line.text, self._max_bytes)
                        answer = await self._stored_answer(finished[number]) if number in finished else None
                        label = Label(parsed.custom_id, users=users_in(parsed.fields.get("body")))
                        await self._output.add(number, label, answer or not_run)
                    number += 1

    async def _stored_answer(self, stream_id: str) -> Answer | None:
        stored = await self._context.stored_streams.collect(stream_id, self._caller)
        return await offload(stored.size, answer_of, stored) if stored else None
