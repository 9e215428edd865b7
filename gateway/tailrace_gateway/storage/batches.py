"""One API key's batches, of OpenAI's kind or of Anthropic's."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Literal, NamedTuple, TypeAlias

from tailrace_gateway.storage.expiry import forget_expiry, remove_at
from tailrace_gateway.storage.files import FILE_PREFIX, Files
from tailrace_gateway.storage.objects import Storage, data_path, is_id, listing_prefix, new_id
from tailrace_runtime.clock import now_s
from tailrace_schemas.records.storage import BatchState, BatchStreams, Cancellation, StoredBatch

Api: TypeAlias = Literal["openai", "anthropic"]
PREFIXES: dict[Api, str] = {"openai": "batch_", "anthropic": "msgbatch_"}
LISTINGS: dict[Api, str] = {"openai": "batches", "anthropic": "message-batches"}
# These are names under `data/ID/`. Every object whose name begins with `WORK` is removed when the batch ends.
WORK, INPUT, RESULTS, STREAMS = "work-", "work-input", "results", "streams-"
# The two files that an OpenAI batch may make.
OUTPUT, ERRORS = "output", "error"


def api_of(batch_id: str) -> Api:
    return "anthropic" if batch_id.startswith(PREFIXES["anthropic"]) else "openai"


def result_file_id(batch_id: str, kind: str, finalized_s: int) -> str:
    return new_id(FILE_PREFIX, finalized_s * 1000, seed=f"{batch_id} {kind}")


async def streams_of(storage: Storage, batch_id: str) -> AsyncIterator[list[str]]:
    """Yield the ids of the streams of those lines of a batch that have results."""
    for name in await storage.names(f"data/{batch_id}"):
        if name.startswith(STREAMS) and (
            streams := await storage.load(data_path(batch_id, name), BatchStreams)
        ):
            yield streams.ids


class BatchView(NamedTuple):
    batch: StoredBatch
    state: BatchState
    has_ended: bool
    cancelled_at: int | None


class Batches:
    def __init__(self, storage: Storage, key_name: str | None, api: Api) -> None:
        self._files = Files(storage, key_name)
        self._storage, self._listing_prefix, self.prefix = (
            storage,
            listing_prefix(LISTINGS[api], key_name),
            PREFIXES[api],
        )

    async def reserve(self, batch_id: str, kept_until: int) -> None:
        await remove_at(self._storage, kept_until, batch_id, f"{self._listing_prefix}/{batch_id}")

    async def publish(self, batch: StoredBatch) -> None:
        await self._storage.save(f"{self._listing_prefix}/{batch.id}", batch)

    async def get(self, batch_id: str) -> BatchView | None:
        if not is_id(batch_id, self.prefix):
            return None
        load = self._storage.load
        asked, end, state, cancellation = await asyncio.gather(
            load(f"{self._listing_prefix}/{batch_id}", StoredBatch),
            load(data_path(batch_id, "end"), BatchState),
            load(data_path(batch_id, "state"), BatchState),
            load(data_path(batch_id, "cancellation"), Cancellation),
        )
        if not asked or now_s() >= asked.kept_until:
            return None
        return BatchView(
            asked, end or state or BatchState(), end is not None, cancellation.at if cancellation else None
        )

    async def ids(self) -> list[str]:
        """Return the batch ids, oldest first. Some may have expired."""
        return await self._storage.names(self._listing_prefix)

    async def save_state(self, batch_id: str, state: BatchState, *, is_last: bool = False) -> None:
        """Save the state. The last one has its own path, so a replaced dispatcher cannot overwrite it."""
        await self._storage.save(data_path(batch_id, "end" if is_last else "state"), state)

    async def note_cancellation(self, batch_id: str, at: int) -> None:
        await self._storage.save(data_path(batch_id, "cancellation"), Cancellation(at=at))

    async def note_streams(self, batch_id: str, number: int, ids: list[str]) -> None:
        await self._storage.save(data_path(batch_id, f"{STREAMS}{number:x}"), BatchStreams(ids=ids))

    async def delete(
        self,
        batch_id: str,
        delete_streams: Callable[[list[str]], Awaitable[None]],
        finalized_s: int | None = None,
    ) -> None:
        """Delete a batch, its streams and its result files. Pass `finalized_s` if its state may be gone.

        The batch stays listed until its text is gone, so it can be deleted again if the store or Kafka fails.
        """
        if not is_id(batch_id, self.prefix):
            return
        storage, view = self._storage, await self.get(batch_id)
        async for ids in streams_of(storage, batch_id):
            await delete_streams(ids)
        if finalized_s := finalized_s or (view.state.times.get("finalizing") if view else None):
            for kind in (OUTPUT, ERRORS):
                await self._files.delete(result_file_id(batch_id, kind, finalized_s))
        for prefix in (WORK, RESULTS):
            await storage.remove_data(batch_id, prefix)
        await storage.remove(f"{self._listing_prefix}/{batch_id}")
        await storage.remove_data(batch_id)
        if view:
            await forget_expiry(storage, view.batch.kept_until, batch_id)
