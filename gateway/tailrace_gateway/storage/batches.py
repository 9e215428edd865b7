"""One API key's batches, of OpenAI's kind or of Anthropic's."""

import asyncio
import time
from typing import Literal, NamedTuple

from tailrace_gateway.storage.expiry import remove_at
from tailrace_gateway.storage.objects import Storage, data_path, is_id, shelf
from tailrace_schemas.storage import BatchState, Cancellation, StoredBatch

PREFIXES = {"openai": "batch_", "anthropic": "msgbatch_"}
_SHELVES = {"openai": "batches", "anthropic": "message-batches"}
# Under `data/ID/`. All that begins with `WORK` is removed when the batch ends.
WORK, INPUT, RESULTS = "work-", "work-input", "results"


class BatchView(NamedTuple):
    asked: StoredBatch
    state: BatchState
    has_ended: bool
    cancelled_at: int | None


class Batches:
    def __init__(self, storage: Storage, key_name: str | None, api: Literal["openai", "anthropic"]) -> None:
        storage.check_set_up()
        self._storage, self._shelf, self.prefix = storage, shelf(_SHELVES[api], key_name), PREFIXES[api]

    async def reserve(self, batch_id: str, kept_until: int) -> None:
        await remove_at(self._storage, kept_until, batch_id, f"{self._shelf}/{batch_id}")

    async def publish(self, batch: StoredBatch) -> None:
        await self._storage.save(f"{self._shelf}/{batch.id}", batch)

    async def get(self, batch_id: str) -> BatchView | None:
        if not is_id(batch_id, self.prefix):
            return None
        load = self._storage.load
        asked, end, state, cancellation = await asyncio.gather(
            load(f"{self._shelf}/{batch_id}", StoredBatch),
            load(data_path(batch_id, "end"), BatchState),
            load(data_path(batch_id, "state"), BatchState),
            load(data_path(batch_id, "cancellation"), Cancellation),
        )
        if not asked or time.time() >= asked.kept_until:
            return None
        return BatchView(
            asked, end or state or BatchState(), end is not None, cancellation.at if cancellation else None
        )

    async def ids(self) -> list[str]:
        """The oldest first. Some may have expired."""
        return await self._storage.names(self._shelf)

    async def save_state(self, batch_id: str, state: BatchState, *, is_last: bool = False) -> None:
        """The last has a name of its own, so that a dispatcher that was replaced cannot undo it."""
        await self._storage.save(data_path(batch_id, "end" if is_last else "state"), state)

    async def note_cancellation(self, batch_id: str, at: int) -> None:
        await self._storage.save(data_path(batch_id, "cancellation"), Cancellation(at=at))

    async def delete(self, batch_id: str) -> None:
        await self._storage.remove(f"{self._shelf}/{batch_id}")
        await self._storage.remove_data(batch_id)
