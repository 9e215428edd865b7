"""Finds, follows, cancels and deletes stored streams, whichever gateway started them."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator

from tailrace_gateway.errors import ApiError
from tailrace_gateway.limits.keys import Keyring
from tailrace_gateway.limits.pools import Hold
from tailrace_gateway.storage.stored_stream import StoredStream
from tailrace_gateway.storage.stream_store import (
    StreamStore,
    delete_streams,
    deleted_among,
    owner_of_deleted,
    starts_of,
)
from tailrace_gateway.streams.feed import Feed, FeedState, Subscription
from tailrace_gateway.streams.queue import WorkQueue
from tailrace_gateway.streams.transport import StreamTransport
from tailrace_gateway.types import Caller
from tailrace_runtime.clock import now_ms
from tailrace_runtime.database.digests import owner_digest
from tailrace_schemas.records.clean import cancellation
from tailrace_schemas.records.ids import stream_address
from tailrace_schemas.records.tokens import RECORDS_LOST, Cancelled

LOOKUP_TIMEOUT_S = 30
# Each join makes the pipeline resend the whole stream. So a feed lingers for a reader who reconnects, and
# readers who join together share one request.
LINGER_S = 10
ASK_AGAIN_S = 1
POLL_INTERVAL_S = 0.25
BY_CLIENT, BY_OPERATOR = "client_cancelled", "operator_cancelled"


class StoredStreams:
    def __init__(
        self, transport: StreamTransport, store: StreamStore, keyring: Keyring, queue: WorkQueue
    ) -> None:
        self._transport, self._store, self._keyring, self._queue = transport, store, keyring, queue
        self._database = store.database

    async def find(self, stream_id: str, caller: Caller) -> StoredStream | None:
        """Return a stored stream, or None if it is unknown, expired, deleted or another key's."""
        stored = await self._get(stream_id, caller.key_name)
        if stored and not (stored.last or stored.is_waiting) and now_ms() > stored.start.deadline:
            return await self._result(stored)
        return stored

    @contextlib.asynccontextmanager
    async def follow(self, stored: StoredStream) -> AsyncIterator[Subscription]:
        """Subscribe to a stream's events from the first, whether it is running or finished."""
        if not stored.last:
            with self._live_feed(stored) as feed, contextlib.closing(Subscription(feed)) as subscription:
                async with _lookup():
                    while not (stored.is_waiting or feed.next or feed.is_absent):
                        await subscription.wait(LOOKUP_TIMEOUT_S)
                if stored.is_waiting or feed.next:
                    polling = asyncio.create_task(self._poll_while_not_open(stored, feed))
                    try:
                        yield subscription
                    finally:
                        polling.cancel()
                    return
            stored = await self._result(stored)
        assert stored.events is not None
        finished = self._new_feed(stored)
        finished.log, finished.last = stored.events, stored.last
        with contextlib.closing(Subscription(finished)) as subscription:
            yield subscription

    async def cancel(self, stored: StoredStream) -> StoredStream:
        """Cancel the stream if it still runs, and return it with its result."""
        await self._request_cancellation(stored)
        return await self._result(stored)

    async def delete(self, stored: StoredStream) -> None:
        """Delete the stream, and cancel it if it still runs."""
        await self._request_cancellation(stored)
        await self._database.write(delete_streams, [stored.start.head.id])

    async def is_deleted(self, stream_id: str) -> bool:
        """Return whether a stream was deleted. It need not be a stored stream."""
        return bool(stream_address(stream_id) and await self._database.read(deleted_among, [stream_id]))

    async def was_deleted_for(self, stream_id: str, caller: Caller) -> bool:
        """Return whether a stream that the caller's key had stored was deleted."""
        return await self._database.read(owner_of_deleted, stream_id) == owner_digest(caller.key_name)

    async def outcome(self, stream_id: str, caller: Caller, opens_by_ms: float) -> StoredStream | None:
        """Wait for the result of a stream started by any process. Return None if it never opens."""
        late_absences = 0
        while True:
            is_late = now_ms() > opens_by_ms
            stored = await self._get(stream_id, caller.key_name)
            if stored and stored.last:
                return stored
            # A worker may report `absent` just before it dies with the result unwritten, so ask twice.
            if late_absences == 2:
                return None
            if stored and await self._wait_while_open(stored):
                await asyncio.sleep(0.02)
                continue
            if is_late:
                late_absences += 1
            await asyncio.sleep(ASK_AGAIN_S)

    async def find_any(self, stream_id: str) -> StoredStream | None:
        """Return a stored stream of any team, for an operator."""
        start = (await self._database.read(starts_of, [stream_id])).get(stream_id)
        return await self.find(stream_id, Caller(start.key_name)) if start else None

    async def cancel_any(self, stream_id: str, reason: str) -> None:
        """Cancel a stream of any team, whether it is stored or not."""
        if stored := await self.find_any(stream_id):
            await self._request_cancellation(stored, reason)
        else:
            self.cancel_by_id(stream_id, reason)

    def cancel_by_id(self, stream_id: str, reason: str = BY_CLIENT) -> None:
        """Cancel the stream if it is open."""
        if address := stream_address(stream_id):
            cancelled = Cancelled(t=now_ms(), id=stream_id, reason=reason)
            self._transport.append(address.tokens_lane, cancelled)

    async def _wait_while_open(self, stored: StoredStream) -> bool:
        """Wait while the stream is open. Return False if the pipeline reports that it is not open."""
        with self._live_feed(stored) as feed, contextlib.closing(Subscription(feed)) as subscription:
            subscription.skip_all()
            # A stream that waits in an engine has no events yet, so silence proves nothing.
            while not (feed.last or feed.is_absent):
                next_before = feed.next
                await subscription.wait(LINGER_S)
                if feed.next == next_before and not (feed.last or feed.is_absent):
                    self._transport.request_events(feed)
            return feed.last is not None and not feed.failed_here

    async def _poll_while_not_open(self, stored: StoredStream, feed: Feed) -> None:
        """Ask the database about a stream that is still queued, or that the pipeline no longer has.

        A reader who joins as a stream ends may catch a repeat of its first events, and none of the others.
        """
        while not feed.last:
            await asyncio.sleep(POLL_INTERVAL_S)
            if feed.next and not feed.is_absent:
                continue
            try:
                latest = await self._get(stored.start.head.id, stored.start.key_name)
            except ApiError:
                continue
            if latest is None:
                feed.fail(cancellation(BY_CLIENT))
            elif latest.events:
                feed.take_all(latest.events)
            elif latest.has_begun and not feed.next:
                self._transport.request_events(feed)

    async def _get(self, stream_id: str, key_name: str | None) -> StoredStream | None:
        with self._memory(key_name) as reading:
            return await self._store.get(stream_id, key_name, reading.grow)

    async def _result(self, stored: StoredStream) -> StoredStream:
        """Wait for the result of a stream that has ended or is about to."""
        absences, asked_ms = 0, now_ms()
        async with _lookup():
            while not stored.last:
                if not (latest := await self._get(stored.start.head.id, stored.start.key_name)):
                    raise ApiError(404, "The stream has been deleted.", code="stream_not_found")
                if (stored := latest).last:
                    break
                if absences == 2:
                    # The pipeline does not know the stream, so Kafka has lost its `opened` entry.
                    self._queue.cancel_unopened(stored.start, RECORDS_LOST)
                    absences += 1
                elif now_ms() - asked_ms > 2 * ASK_AGAIN_S * 1000:
                    absences += not await self._wait_while_open(stored)
                    asked_ms = now_ms()
                await asyncio.sleep(0.02)
        return stored

    @contextlib.contextmanager
    def _live_feed(self, stored: StoredStream) -> Iterator[Feed]:
        inbox, stream_id = self._transport.inbox, stored.start.head.id
        if (feed := inbox.feeds.get(stream_id)) is None:
            feed = self._new_feed(stored)
            feed.state = FeedState.JOINED
        inbox.use(feed)
        is_joined = feed.state is not FeedState.FOLLOWING
        if is_joined and not feed.next and now_ms() - feed.asked_ms > ASK_AGAIN_S * 1000:
            self._transport.request_events(feed)
        try:
            yield feed
        finally:
            if is_joined and feed.next and not feed.last:
                asyncio.get_running_loop().call_later(LINGER_S, inbox.release, feed)
            else:
                inbox.release(feed)

    def _new_feed(self, stored: StoredStream) -> Feed:
        start = stored.start
        return Feed(start.head.id, start.deadline, self._memory(start.key_name), keeps_all=True)

    def _memory(self, key_name: str | None) -> Hold:
        return Hold(self._keyring.allowance(key_name).memory)

    async def _request_cancellation(self, stored: StoredStream, reason: str = BY_CLIENT) -> None:
        if stored.is_waiting:
            self._queue.cancel_unopened(stored.start, cancellation(reason))
        if not stored.last:
            self.cancel_by_id(stored.start.head.id, reason)
        if stored.is_waiting:
            async with _lookup():
                await self._queue.flush()
            await self._queue.withdraw(stored.start)


@contextlib.asynccontextmanager
async def _lookup() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(LOOKUP_TIMEOUT_S):
            yield
    except TimeoutError:
        raise ApiError(503, "Kafka or the pipeline did not answer in time.", code="unavailable") from None
