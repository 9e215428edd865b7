"""What a dispatcher's sources of work share."""

import asyncio
import contextlib
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any, TypeVar

from tailrace_gateway.dispatch.backlog import Backlog, Handle
from tailrace_gateway.dispatch.limiter import NO_MODEL, DispatchLimiter, per_key
from tailrace_gateway.dispatch.names import ModelNames
from tailrace_gateway.dispatch.response_runner import ResponseRunner
from tailrace_gateway.dispatch.runner import RequestRunner
from tailrace_gateway.limits.keys import Keyring
from tailrace_gateway.storage.file_store import FileStore
from tailrace_gateway.streams.stored_streams import StoredStreams
from tailrace_gateway.streams.transport import StreamTransport
from tailrace_gateway.types import Caller
from tailrace_runtime.database.database import Database
from tailrace_runtime.kafka.cluster import Cluster

T = TypeVar("T")
# These bound memory: a running batch holds its index, and one that is being read holds a line and an upload.
RUNNING_BATCHES_PER_KEY = 32
BATCHES_READ_AT_ONCE = 2


@dataclass
class DispatchContext:
    cluster: Cluster
    transport: StreamTransport
    database: Database
    store: FileStore
    stored_streams: StoredStreams
    keyring: Keyring
    names: ModelNames
    limiter: DispatchLimiter
    runner: RequestRunner
    response_runner: ResponseRunner

    def __post_init__(self) -> None:
        self._backlogs: list[Backlog[Any]] = []
        self._reading = asyncio.Semaphore(BATCHES_READ_AT_ONCE)
        self._reading_for = defaultdict[str | None, asyncio.Lock](asyncio.Lock)
        self.running_batches = per_key(RUNNING_BATCHES_PER_KEY)

    @contextlib.asynccontextmanager
    async def backlog(self, key_name: str | None, handle: Handle[T]) -> AsyncIterator[Backlog[T]]:
        """Run a backlog. On exit, wait until every added item is done."""
        backlog = Backlog(self.limiter, key_name, handle)
        self._backlogs.append(backlog)
        try:
            async with backlog.tasks:
                yield backlog
        finally:
            self._backlogs.remove(backlog)

    @contextlib.asynccontextmanager
    async def read_slot(self, key_name: str | None) -> AsyncIterator[None]:
        """Hold one of the slots for reading a whole file. A key may hold only one at a time."""
        async with self._reading_for[key_name], self._reading:
            yield

    def backlog_key(self, model: str | None, caller: Caller) -> str:
        """Return the name of the backlog queue in which a request for the model waits."""
        return model if model and self.names.knows(model, caller.allowed_models) else NO_MODEL

    def unfinished(self) -> Counter[tuple[str | None, str]]:
        """Count by key and model. Paused work counts under no model, so that it wakes no engine."""
        counts: Counter[tuple[str | None, str]] = Counter()
        for backlog in self._backlogs:
            is_paused = self.limiter.is_paused(backlog.key_name)
            for model, count in backlog.unfinished.items():
                counts[backlog.key_name, NO_MODEL if is_paused else model] += count
        return +counts
