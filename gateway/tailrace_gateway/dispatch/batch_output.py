"""A batch's results. They go to the store in parts, which the journal lists, and are joined at the end."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator

from tailrace_gateway.dispatch.answers import Answer, anthropic_line, openai_line
from tailrace_gateway.dispatch.completed import CompletedSet
from tailrace_gateway.dispatch.journal import Journal
from tailrace_gateway.dispatch.retries import retry_forever
from tailrace_gateway.storage.batches import ERRORS, OUTPUT, RESULTS, WORK, Batches, result_file_id
from tailrace_gateway.storage.files import Files
from tailrace_gateway.storage.objects import Storage, data_path
from tailrace_runtime.clock import now_s
from tailrace_schemas.records.queue import Progress
from tailrace_schemas.records.storage import BatchState, StoredBatch, StoredFile

PART_BYTES = 2 << 20
# The pause between two parts grows with their number, since each saved progress lists them all.
SAVE_INTERVAL_S, PARTS_PER_EXTRA_SECOND = 0.5, 100


class BatchOutput:
    def __init__(self, storage: Storage, journal: Journal, batch: StoredBatch, key_name: str | None) -> None:
        self._storage, self._journal, self._batch = storage, journal, batch
        self._batches, self._files = Batches(storage, key_name, batch.api), Files(storage, key_name)
        saved = journal.progress.get(batch.id) or Progress()
        # These four attributes run ahead of the saved progress.
        self.done, self.counts, self.times = CompletedSet(saved), Counter(saved.counts), dict(saved.times)
        self._parts = list(saved.parts)
        self._lines: dict[str, list[bytes]] = {OUTPUT: [], ERRORS: []}
        self._unsaved: list[str] = []
        self._unsaved_bytes = 0
        self._saving = asyncio.Lock()

    def reach(self, status: str) -> None:
        self.times.setdefault(status, now_s())

    async def add(self, number: int, name: str, custom_id: str, answer: Answer) -> None:
        """Add a line's answer. This blocks while the store is slow, so that no more work is started."""
        if self._batch.api == "anthropic":
            kind, line = OUTPUT, anthropic_line(custom_id, answer)
        else:
            kind = OUTPUT if answer.kind == "succeeded" else ERRORS
            line = openai_line(name, custom_id, self._batch.endpoint, answer)
        self._lines[kind].append(line + b"\n")
        self._unsaved.append(name)
        self._unsaved_bytes += len(line)
        self.done.add(number)
        self.counts.update({answer.kind: 1, **answer.usage})
        if self._unsaved_bytes > PART_BYTES:
            async with self._saving:
                if self._unsaved_bytes > PART_BYTES:
                    await self._save()

    async def keep_saving(self) -> None:
        while True:
            await asyncio.sleep(SAVE_INTERVAL_S + len(self._parts) / PARTS_PER_EXTRA_SECOND)
            if self._unsaved:
                await self.save()

    async def save(self) -> None:
        async with self._saving:
            await self._save()

    async def _save(self) -> None:
        """Save the new results. Nothing changes until the parts are stored, so cancelling is always safe."""
        progress = self.done.as_progress()
        progress.counts, progress.times = dict(self.counts), dict(self.times)
        names, size = list(self._unsaved), self._unsaved_bytes
        taken = {kind: list(lines) for kind, lines in self._lines.items() if lines}
        parts = [f"{kind}-{self._journal.next_number():x}" for kind in taken]
        for part, lines in zip(parts, taken.values(), strict=True):
            await retry_forever(self._storage.save, data_path(self._batch.id, WORK + part), b"".join(lines))
        if streams := [stream_id for name in names for stream_id in self._journal.claims.get(name, ())]:
            await retry_forever(
                self._batches.note_streams, self._batch.id, self._journal.next_number(), streams
            )
        for kind, lines in taken.items():
            del self._lines[kind][: len(lines)]
        del self._unsaved[: len(names)]
        self._unsaved_bytes -= size
        self._parts += parts
        progress.parts = list(self._parts)
        await self._journal.save(self._batch.id, progress)
        # An erasure may have missed the latest list of streams, so the claims must keep naming them.
        if not self._journal.is_erased(self._batch.id):
            self._journal.drop_claims(names)
        await retry_forever(
            self._batches.save_state, self._batch.id, BatchState(times=progress.times, counts=progress.counts)
        )

    async def join(self) -> BatchState:
        """Join the parts into the result files, after the last `save`. A repeat gives the same files."""
        state = BatchState(counts=dict(self.counts))
        if self._batch.api == "anthropic":
            await self._storage.write(data_path(self._batch.id, RESULTS), self._content(OUTPUT))
        else:
            state.output_file_id, state.error_file_id = await self._file(OUTPUT), await self._file(ERRORS)
        return state

    async def _file(self, kind: str) -> str | None:
        if not any(part.startswith(kind) for part in self._parts):
            return None
        batch, created = self._batch, self.times["finalizing"]
        file_id = result_file_id(batch.id, kind, created)
        file = StoredFile(
            id=file_id,
            bytes=await self._files.write(file_id, self._content(kind)),
            filename=f"{batch.id}_{kind}.jsonl",
            purpose="batch_output",
            created_at=created,
            expires_at=created + batch.output_lifetime_s,
        )
        await self._files.publish(file)
        return file_id

    async def _content(self, kind: str) -> AsyncIterator[bytes]:
        for part in self._parts:
            if part.startswith(kind):
                async for chunk in self._storage.read(data_path(self._batch.id, WORK + part)):
                    yield chunk
