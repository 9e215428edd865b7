"""Runs one batch to its end, resuming from the progress that a previous dispatcher saved."""

import asyncio
import logging
from functools import partial

from tailrace_gateway.dispatch.answers import Answer
from tailrace_gateway.dispatch.batch_input import Index, text_lines
from tailrace_gateway.dispatch.batch_output import BatchOutput
from tailrace_gateway.dispatch.context import DispatchContext
from tailrace_gateway.dispatch.journal import Journal
from tailrace_gateway.dispatch.launcher import caller_of
from tailrace_gateway.dispatch.limiter import Permit
from tailrace_gateway.dispatch.lines import read_line
from tailrace_gateway.dispatch.retries import first_of, retry_forever
from tailrace_gateway.dispatch.runner import QueuedRequest, answer_of
from tailrace_gateway.offload import offload, set_current_key
from tailrace_gateway.storage.batches import INPUT, WORK, Batches, BatchView, api_of
from tailrace_gateway.storage.files import content_path
from tailrace_gateway.storage.objects import data_path
from tailrace_gateway.streams.queue import LONGEST_WAIT_MS
from tailrace_runtime.clock import now_ms
from tailrace_runtime.encoding.text import as_utf8
from tailrace_schemas.api.batches import MAX_LINES, MAX_MESSAGE_REQUESTS
from tailrace_schemas.records.queue import Progress, QueueEntry
from tailrace_schemas.records.storage import BatchState, LineError, StoredBatch

log = logging.getLogger("tailrace.dispatcher")
# A gateway stores a batch just after it has written the queue entry, unless it dies in between.
STORED_WITHIN_MS = 600_000
POLL_INTERVAL_S = 0.25
_GONE = LineError(code="file_not_found", message="The batch's input or results were deleted before it ended.")
_NOT_TEXT = LineError(code="invalid_json_line", message="The file is neither UTF-8 nor UTF-16 text.")


async def run_batch(context: DispatchContext, journal: Journal, entry: QueueEntry) -> None:
    storage = context.storage
    if not storage.is_set_up:
        log.error("The batch %s waits, because this dispatcher has no --files-url", entry.id)
        await asyncio.Future()
    set_current_key(entry.key_name)
    batches = Batches(storage, entry.key_name, api_of(entry.id))
    if not entry.erased:
        await first_of(_run_to_end(context, journal, entry, batches), _until_erased(journal, entry.id))
    if journal.is_erased(entry.id):
        await _erase(context, journal, entry.id, batches)
    journal.close_entry(entry.id)
    journal.drop_claims(journal.claimed(entry.id).values())


async def _run_to_end(
    context: DispatchContext, journal: Journal, entry: QueueEntry, batches: Batches
) -> None:
    if (view := await _find(batches, entry)) and not view.has_ended:
        state = await _Batch(context, journal, entry, view.batch).run()
        # A dispatcher that was replaced finds its files gone, because the batch has ended.
        if (latest := await retry_forever(batches.get, entry.id)) and not latest.has_ended:
            await retry_forever(batches.save_state, entry.id, state, is_last=True)
        # If the batch was deleted meanwhile, what was written since then must be deleted too.
        if not await retry_forever(batches.get, entry.id):
            await _erase(context, journal, entry.id, batches)
        log.info(
            "Batch ended",
            extra={"fields": {"batch_id": entry.id, "key_name": entry.key_name, **state.counts}},
        )
    await retry_forever(context.storage.remove_data, entry.id, WORK)


async def _until_erased(journal: Journal, batch_id: str) -> None:
    while not journal.is_erased(batch_id):
        await asyncio.sleep(POLL_INTERVAL_S)


async def _erase(context: DispatchContext, journal: Journal, batch_id: str, batches: Batches) -> None:
    claimed = [stream_id for name in journal.claimed(batch_id).values() for stream_id in journal.claims[name]]
    await retry_forever(context.stored_streams.hide, claimed)
    await asyncio.gather(*map(context.runner.cancel, claimed))
    finalized_s = journal.progress.get(batch_id, Progress()).times.get("finalizing")
    await retry_forever(batches.delete, batch_id, context.stored_streams.hide, finalized_s)
    log.info("Batch erased", extra={"fields": {"batch_id": batch_id}})


async def _find(batches: Batches, entry: QueueEntry) -> BatchView | None:
    pause_s = 0.05
    while not (view := await retry_forever(batches.get, entry.id)):
        if now_ms() > entry.expires - LONGEST_WAIT_MS + STORED_WITHIN_MS:
            log.warning("Dropping the batch %s, which is not under this dispatcher's --files-url", entry.id)
            return None
        await asyncio.sleep(pause_s)
        pause_s = min(pause_s * 2, 10)
    return view


class _Batch:
    def __init__(
        self, context: DispatchContext, journal: Journal, entry: QueueEntry, batch: StoredBatch
    ) -> None:
        self._context, self._journal, self._entry, self._batch = context, journal, entry, batch
        self._storage, self._max_bytes = context.storage, context.transport.settings.max_body_bytes
        self._caller, self._input = caller_of(entry), data_path(batch.id, INPUT)
        self._output = BatchOutput(self._storage, journal, batch, entry.key_name)
        self._index: Index | None = None

    async def run(self) -> BatchState:
        """Run the batch, and return its final state."""
        output = self._output
        try:
            if "in_progress" not in output.times and (errors := await self._check()):
                return self._failed(errors)
            if "finalizing" not in output.times:
                await self._answer_all()
            state = await retry_forever(output.join)
        except* FileNotFoundError:
            state = self._failed([_GONE])
        if not state.errors:
            output.reach(self._last_status())
            state.times = output.times
        return state

    def _last_status(self) -> str:
        if "cancelling" in self._output.times:
            return "cancelled"
        return "expired" if self._output.counts["expired"] else "completed"

    def _failed(self, errors: list[LineError]) -> BatchState:
        self._output.reach("failed")
        return BatchState(times=self._output.times, errors=errors)

    async def _check(self) -> list[LineError]:
        try:
            if file_id := self._batch.input_file_id:
                async with self._context.read_slot(self._entry.key_name):
                    await retry_forever(self._copy, file_id)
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

    async def _copy(self, file_id: str) -> None:
        await self._storage.write(self._input, as_utf8(self._storage.read(content_path(file_id))))

    async def _read_index(self) -> Index:
        max_lines = MAX_LINES if self._batch.api == "openai" else MAX_MESSAGE_REQUESTS
        index = Index(max_lines, self._max_bytes, partial(self._context.backlog_key, caller=self._caller))
        async with self._context.read_slot(self._entry.key_name):
            await index.build(self._storage, self._input)
        return index

    async def _answer_all(self) -> None:
        output = self._output
        if not self._must_stop:
            await first_of(self._work(), self._until_must_stop(), output.keep_saving())
        if self._is_cancelled:
            output.reach("cancelling")
        if output.done.floor < output.counts["total"]:
            await self._finish_early()
        output.reach("finalizing")
        await output.save()

    @property
    def _is_cancelled(self) -> bool:
        return (
            "cancelling" in self._output.times
            or self._journal.entries.get(self._entry.id, self._entry).cancelled
        )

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
            claimed = self._journal.claimed(self._batch.id)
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
            load=partial(retry_forever, self._storage.read_range, self._input, start, start + size),
            endpoint=self._batch.endpoint,
            batch_id=self._batch.id,
            expires_ms=self._entry.expires,
        )
        label, answer = await self._context.runner.answer(self._journal, request, permit)
        assert label.custom_id is not None
        await self._output.add(number, request.name, label.custom_id, answer)

    async def _finish_early(self) -> None:
        """Answer the remaining lines of a cancelled or expired batch. A finished stream keeps its answer."""
        finished = await self._cancel_streams()
        await retry_forever(self._answer_the_rest, finished)

    async def _cancel_streams(self) -> dict[int, str]:
        """Cancel the claimed streams, and return the ids of those that had finished, by line number."""
        finished = {}

        async def cancel(number: int, stream_id: str) -> None:
            await self._context.runner.cancel(stream_id)
            stored = await self._context.runner.collect(stream_id, self._caller)
            if stored and stored.last and not stored.last.is_error:
                finished[number] = stream_id

        async with asyncio.TaskGroup() as tasks:
            for number, name in self._journal.claimed(self._batch.id).items():
                for stream_id in self._journal.claims[name] if number not in self._output.done else ():
                    tasks.create_task(cancel(number, stream_id))
        return finished

    async def _answer_the_rest(self, finished: dict[int, str]) -> None:
        not_run = Answer("canceled" if self._is_cancelled else "expired")
        number = 0
        async with self._context.read_slot(self._entry.key_name):
            async for lines in text_lines(self._storage.read(self._input), self._max_bytes):
                for line in lines:
                    if number not in self._output.done and line.text:
                        parsed = await offload(len(line.text), read_line, line.text, self._max_bytes)
                        answer = await self._stored_answer(finished[number]) if number in finished else None
                        await self._output.add(
                            number, f"{self._batch.id}/{number}", parsed.custom_id, answer or not_run
                        )
                    number += 1

    async def _stored_answer(self, stream_id: str) -> Answer | None:
        stored = await self._context.runner.collect(stream_id, self._caller)
        return await offload(stored.size, answer_of, stored) if stored else None
