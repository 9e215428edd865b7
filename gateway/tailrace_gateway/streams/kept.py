"""Finds, follows, cancels and deletes kept streams, whichever gateway started them."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Iterator

from tailrace_gateway.admission.keys import Keyring
from tailrace_gateway.admission.pools import Hold
from tailrace_gateway.errors import ApiError
from tailrace_gateway.streams.feed import Feed, Subscription
from tailrace_gateway.streams.results.store import Store
from tailrace_gateway.streams.results.stored import Stored
from tailrace_gateway.streams.wiring import Wiring
from tailrace_gateway.types import Caller
from tailrace_runtime.clock import now_ms
from tailrace_runtime.errors import UserError
from tailrace_schemas.ids import stream_address
from tailrace_schemas.tokens import Cancelled, Watched

log = logging.getLogger("tailrace.gateway")
LOOKUP_TIMEOUT_S = 30
# Each join makes the pipeline say the whole stream again. So a feed stays for a reader who comes back, and
# readers who come together ask once.
LINGER_S = 10
ASK_AGAIN_S = 1


class KeptStreams:
    def __init__(self, wiring: Wiring, store: Store, keyring: Keyring) -> None:
        self._wiring, self._store, self._keyring = wiring, store, keyring

    async def find(self, stream_id: str, caller: Caller) -> Stored | None:
        """None if it is unknown, expired, deleted or another key's."""
        async with _lookup():
            stored = await self._get(stream_id, caller.key_name)
        return stored if stored and stored.start.key_name == caller.key_name else None

    @contextlib.asynccontextmanager
    async def follow(self, stored: Stored) -> AsyncIterator[Subscription]:
        """Its events from the first, live or finished."""
        if not stored.last:
            with self._live_feed(stored) as feed, contextlib.closing(Subscription(feed)) as subscription:
                async with _lookup():
                    while not (feed.next or feed.is_absent):
                        await subscription.wait(LOOKUP_TIMEOUT_S)
                if feed.next:
                    yield subscription
                    return
            stored = await self._result(stored)
        assert stored.events is not None
        finished = self._new_feed(stored)
        finished.log, finished.last = stored.events, stored.last
        with contextlib.closing(Subscription(finished)) as subscription:
            yield subscription

    async def cancel(self, stored: Stored) -> Stored:
        """Cancels it if it still runs, and returns it ended."""
        self._call_off(stored)
        return await self._result(stored)

    async def delete(self, stored: Stored) -> None:
        """Cancels it if it still runs, and hides it on every gateway."""
        self._call_off(stored)
        async with _lookup():
            await self._store.delete(stored.start.head.id)

    async def _get(self, stream_id: str, key_name: str | None) -> Stored | None:
        with self._memory(key_name) as reading:
            return await self._store.get(stream_id, reading.grow)

    async def _result(self, stored: Stored) -> Stored:
        """Of a stream that has ended, or is about to."""
        async with _lookup():
            while not stored.last:
                if not (latest := await self._get(stored.start.head.id, stored.start.key_name)):
                    raise ApiError(404, "The stream has been deleted.", code="stream_not_found")
                stored = latest
                if not stored.last:
                    await asyncio.sleep(0.02)
        return stored

    @contextlib.contextmanager
    def _live_feed(self, stored: Stored) -> Iterator[Feed]:
        inbox, stream_id = self._wiring.inbox, stored.start.head.id
        if (feed := inbox.feeds.get(stream_id)) is None:
            feed = self._new_feed(stored)
            feed.is_joining = True
        inbox.use(feed)
        if feed.is_joining and not feed.next and now_ms() - feed.asked_ms > ASK_AGAIN_S * 1000:
            feed.asked_ms, feed.is_absent = now_ms(), False
            self._wiring.append(feed.address.tokens_lane, Watched(t=now_ms(), id=stream_id, lane=inbox.lane))
        try:
            yield feed
        finally:
            if feed.is_joining and feed.next and not feed.last:
                asyncio.get_running_loop().call_later(LINGER_S, inbox.release, feed)
            else:
                inbox.release(feed)

    def _new_feed(self, stored: Stored) -> Feed:
        start = stored.start
        return Feed(start.head.id, start.deadline, self._memory(start.key_name), keeps_all=True)

    def _memory(self, key_name: str | None) -> Hold:
        return Hold(self._keyring.allowance(key_name).memory)

    def _call_off(self, stored: Stored) -> None:
        stream_id = stored.start.head.id
        if not stored.last and (address := stream_address(stream_id)):
            self._wiring.append(
                address.tokens_lane, Cancelled(t=now_ms(), id=stream_id, reason="client_cancelled")
            )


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
