"""Finds, follows, cancels and deletes kept streams, whichever gateway started them."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

from tailrace_gateway.errors import ApiError
from tailrace_gateway.streams.flight import Wiring
from tailrace_gateway.streams.inbox import Subscription
from tailrace_gateway.streams.results.store import Store, Stored
from tailrace_gateway.types import Caller
from tailrace_runtime.clock import now_ms
from tailrace_runtime.codec import encode
from tailrace_runtime.errors import UserError
from tailrace_runtime.kafka.topics import Topic
from tailrace_schemas.ids import stream_address
from tailrace_schemas.tokens import Cancelled, StreamEntry, Watched

log = logging.getLogger("tailrace.gateway")
LOOKUP_TIMEOUT_S = 30


class KeptStreams:
    def __init__(self, wiring: Wiring, store: Store) -> None:
        self._wiring, self._store = wiring, store

    async def find(self, stream_id: str, caller: Caller) -> Stored | None:
        """None if it is unknown, expired, deleted or another key's."""
        async with _lookup():
            stored = await self._store.get(stream_id)
        return stored if stored and stored.start.key_name == caller.key_name else None

    @contextlib.asynccontextmanager
    async def follow(self, stored: Stored) -> AsyncIterator[Subscription]:
        """Its events from the first, live or finished."""
        start, inbox = stored.start, self._wiring.inbox
        if stored.events is None:
            subscription = inbox.subscribe(start.head.id, joining=True)
            try:
                self._append(Watched(t=now_ms(), id=start.head.id, lane=inbox.lane))
                async with _lookup():
                    while not (subscription.next or subscription.absent or subscription.last):
                        await subscription.wait(LOOKUP_TIMEOUT_S)
                if subscription.next or subscription.last:
                    yield subscription
                    return
            finally:
                inbox.unsubscribe(subscription)
            stored = await self._result(stored)
        finished = Subscription(start.head.id)
        finished.pending = list(stored.events or ())
        finished.last = finished.pending[-1]
        yield finished

    async def cancel(self, stored: Stored) -> Stored:
        self._call_off(stored)
        return await self._result(stored)

    async def delete(self, stored: Stored) -> None:
        self._call_off(stored)
        async with _lookup():
            await self._store.delete(stored.start.head.id)

    async def _result(self, stored: Stored) -> Stored:
        """Of a stream that has ended, or is about to."""
        async with _lookup():
            while stored.events is None:
                if not (latest := await self._store.get(stored.start.head.id)):
                    raise ApiError(404, "The stream has been deleted.", code="stream_not_found")
                if (stored := latest).events is None:
                    await asyncio.sleep(0.02)
        return stored

    def _call_off(self, stored: Stored) -> None:
        if stored.events is None:
            self._append(Cancelled(t=now_ms(), id=stored.start.head.id, reason="client_cancelled"))

    def _append(self, entry: StreamEntry) -> None:
        address = stream_address(entry.id)
        assert address is not None
        self._wiring.writer.add_to_frame(Topic.TOKENS, address.tokens_lane, encode([entry.model_dump()]))


@contextlib.asynccontextmanager
async def _lookup() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(LOOKUP_TIMEOUT_S):
            yield
    except TimeoutError:
        raise ApiError(503, "Kafka or the pipeline did not answer in time.", code="unavailable") from None
    except UserError as refusal:
        log.error("%s", refusal)
        raise ApiError(500, "Kafka refused; the gateway's log says why.", code="kafka_refused") from None
