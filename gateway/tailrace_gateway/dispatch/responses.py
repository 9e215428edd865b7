"""One key's background responses in one lane."""

import asyncio

from tailrace_gateway.dispatch.context import DispatchContext
from tailrace_gateway.dispatch.lease import Lease
from tailrace_gateway.dispatch.limiter import Permit
from tailrace_gateway.offload import set_current_key
from tailrace_gateway.retries import first_of
from tailrace_runtime.clock import now_ms
from tailrace_schemas.records.queue import QueueEntry

POLL_INTERVAL_S = 1


class BackgroundResponses:
    def __init__(self, context: DispatchContext, lease: Lease, key_name: str | None) -> None:
        self._context, self._lease, self._key_name = context, lease, key_name
        # The queue entries that were added or removed.
        self.news: asyncio.Queue[QueueEntry] = asyncio.Queue()
        # The waiting entries by id, oldest first.
        self._waiting: dict[str, QueueEntry] = {}

    async def run(self) -> None:
        set_current_key(self._key_name)
        async with self._context.backlog(self._key_name, self._run_to_end) as backlog:

            async def apply_changes() -> None:
                while entry := await self.news.get():
                    if entry.id not in self._lease.entries:
                        if self._waiting.pop(entry.id, None):
                            backlog.discard(entry.model, entry.id)
                    elif entry.id in self._lease.claims:
                        backlog.add_now(entry.model, entry.id)
                    else:
                        self._waiting[entry.id] = entry
                        backlog.add(entry.model, entry.id)

            async def expire() -> None:
                while True:
                    oldest = next(iter(self._waiting.values()), None)
                    if oldest and now_ms() >= oldest.expires:
                        del self._waiting[oldest.id]
                        if backlog.discard(oldest.model, oldest.id):
                            backlog.add_now(oldest.model, oldest.id)
                        await asyncio.sleep(0.01)
                    else:
                        await asyncio.sleep(POLL_INTERVAL_S)

            await first_of(apply_changes(), expire())

    async def _run_to_end(self, response_id: str, permit: Permit) -> None:
        self._waiting.pop(response_id, None)
        if entry := self._lease.entries.get(response_id):
            running = self._context.response_runner.run(self._lease, entry, permit)
            await first_of(running, self._until_withdrawn(response_id))
            await self._lease.close_entry(response_id)

    async def _until_withdrawn(self, response_id: str) -> None:
        while response_id in self._lease.entries:
            await asyncio.sleep(POLL_INTERVAL_S)
