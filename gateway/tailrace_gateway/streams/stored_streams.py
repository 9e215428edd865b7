"""Finds, follows, cancels and deletes stored streams, whichever gateway started them."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Coroutine, Iterator
from typing import Any

from tailrace_gateway.errors import ApiError
from tailrace_gateway.limits.keys import Keyring
from tailrace_gateway.limits.pools import Hold
from tailrace_gateway.retries import retry_forever
from tailrace_gateway.storage.runs import ask_to_end
from tailrace_gateway.storage.stored_stream import StoredStream
from tailrace_gateway.storage.stream_store import (
    StreamStore,
    delete_streams,
    deleted_among,
    owner_of_deleted,
    starts_of,
)
from tailrace_gateway.streams.feed import Feed, Subscription
from tailrace_gateway.streams.joining import ASK_AGAIN_S, LINGER_S, POLL_INTERVAL_S, Joiner
from tailrace_gateway.streams.queue import WorkQueue
from tailrace_gateway.streams.run_reader import RunReader
from tailrace_gateway.streams.transport import StreamTransport
from tailrace_gateway.types import Caller
from tailrace_runtime.clock import now_ms
from tailrace_runtime.database.digests import owner_digest
from tailrace_schemas.records.clean import BY_CLIENT, cancellation
from tailrace_schemas.records.ids import stream_address
from tailrace_schemas.records.results import Start
from tailrace_schemas.records.tokens import ABANDONED, RECORDS_LOST, Cancelled

LOOKUP_TIMEOUT_S = 30
# A stream whose row has just been inserted gets this many polls to be opened.
OPENING_POLLS = 12


class StoredStreams:
    def __init__(
        self, transport: StreamTransport, store: StreamStore, keyring: Keyring, queue: WorkQueue
    ) -> None:
        self._transport, self._store, self._keyring, self._queue = transport, store, keyring, queue
        self._database, self._joiner = store.database, Joiner(transport, keyring)
        self.run_reader = RunReader(store, self._joiner)

    async def find(self, stream_id: str, caller: Caller) -> StoredStream | None:
        """Return a stored stream, or None if it is unknown, expired, deleted or another key's."""
        return await self._settled(await self._get(stream_id, caller.key_name))

    @contextlib.asynccontextmanager
    async def follow(self, stored: StoredStream) -> AsyncIterator[Subscription]:
        """Subscribe to a stream's events from the first, whether it is running or finished."""
        if stored.start.is_run and not stored.last:
            feed = self.new_feed(stored.start)
            filling = _in_background(self.run_reader.fill(feed, stored.start))
            with feed.memory, contextlib.closing(Subscription(feed)) as subscription, filling:
                yield subscription
            return
        if not stored.last:
            with self._joiner.join(stored.start) as subscription:
                if stored.is_waiting or await _has_events(subscription):
                    with _in_background(self._poll_while_not_open(stored, subscription.feed)):
                        yield subscription
                    return
            stored = await self._result(stored)
        assert stored.events is not None
        finished = self.new_feed(stored.start)
        finished.log, finished.last = stored.events, stored.last
        with finished.memory, contextlib.closing(Subscription(finished)) as subscription:
            yield subscription

    def new_feed(self, start: Start) -> Feed:
        return self._joiner.new_feed(start)

    async def confirm(self, stored: StoredStream) -> StoredStream:
        """Return a stream once it is known to run, wait or have ended. End one that never reached Kafka."""
        for _ in range(OPENING_POLLS):
            if stored.last or stored.is_waiting or stored.start.is_run:
                return stored
            with self._joiner.join(stored.start) as subscription:
                if await _has_events(subscription):
                    return stored
            await asyncio.sleep(POLL_INTERVAL_S)
            stored = await self._latest(stored)
        return await self._result(stored)

    async def cancel(self, stored: StoredStream) -> StoredStream:
        """Cancel the stream if it still runs, and return it with its result."""
        await self._request_cancellation(stored)
        return await self._result(stored)

    async def delete(self, stored: StoredStream) -> None:
        """Delete the stream, and cancel it if it still runs."""
        await self._request_cancellation(stored)
        for turn_id in await self._database.write(delete_streams, [stored.start.head.id]):
            await self.cancel_claimed(turn_id)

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

    async def collect(self, stream_id: str, caller: Caller) -> StoredStream | None:
        """Wait for a claimed stream's result. Return None if it has not run; it then never will."""
        stored = await retry_forever(self.find, stream_id, caller)
        if not (stored and stored.last):
            await self._queue.abandon(stream_id)
            stored = await retry_forever(self.outcome, stream_id, caller, opens_by_ms=0)
        if stored and stored.last and stored.last.payload.get("code") != ABANDONED.code:
            return stored
        return None

    async def cancel_claimed(self, stream_id: str) -> None:
        """Stop a claimed stream. Abandon it first, or it could open after the cancellation and run on."""
        await self._queue.abandon(stream_id)
        self.cancel_by_id(stream_id)

    async def find_any(self, stream_id: str) -> StoredStream | None:
        """Return a stored stream of any team, for an operator."""
        return await self._settled(await self.get_any(stream_id))

    async def get_any(self, stream_id: str) -> StoredStream | None:
        """Like `find_any`, but do not wait for the end of a stream that is past its deadline."""
        start = (await self._database.read(starts_of, [stream_id])).get(stream_id)
        return await self._get(stream_id, start.key_name) if start else None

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
        with self._joiner.join(stored.start) as subscription:
            feed = subscription.feed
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
        with Hold(self._keyring.allowance(key_name).memory) as reading:
            return await self._store.get(stream_id, key_name, reading.grow)

    async def _result(self, stored: StoredStream) -> StoredStream:
        """Wait for the result of a stream that has ended or is about to."""
        absences, asked_ms = 0, now_ms()
        async with _lookup():
            while not stored.last:
                if (stored := await self._latest(stored)).last:
                    break
                if absences == 2:
                    # The pipeline does not know the stream, so Kafka has lost its `opened` entry.
                    self._queue.cancel_unopened(stored.start, RECORDS_LOST)
                    absences += 1
                elif not stored.start.is_run and now_ms() - asked_ms > 2 * ASK_AGAIN_S * 1000:
                    absences += not await self._wait_while_open(stored)
                    asked_ms = now_ms()
                await asyncio.sleep(0.02)
        return stored

    async def _settled(self, stored: StoredStream | None) -> StoredStream | None:
        if stored and not (stored.last or stored.is_waiting) and now_ms() > stored.start.deadline:
            return await self._result(stored)
        return stored

    async def _latest(self, stored: StoredStream) -> StoredStream:
        if latest := await self._get(stored.start.head.id, stored.start.key_name):
            return latest
        raise ApiError(404, "The stream has been deleted.", code="stream_not_found")

    async def _request_cancellation(self, stored: StoredStream, reason: str = BY_CLIENT) -> None:
        if stored.last:
            return
        if stored.start.is_run:
            await self._database.write(ask_to_end, stored.start.head.id, cancellation(reason))
        else:
            if stored.is_waiting:
                self._queue.cancel_unopened(stored.start, cancellation(reason))
            self.cancel_by_id(stored.start.head.id, reason)
        if stored.is_waiting:
            async with _lookup():
                await self._queue.flush()
            await self._queue.withdraw(stored.start)


async def _has_events(subscription: Subscription) -> bool:
    """Wait for a joined stream's first event. Return False if the pipeline reports that it is not open."""
    feed = subscription.feed
    async with _lookup():
        while not (feed.next or feed.is_absent):
            await subscription.wait(LOOKUP_TIMEOUT_S)
    return feed.next > 0


@contextlib.contextmanager
def _in_background(work: Coroutine[Any, Any, None]) -> Iterator[None]:
    task = asyncio.create_task(work)
    try:
        yield
    finally:
        task.cancel()


@contextlib.asynccontextmanager
async def _lookup() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(LOOKUP_TIMEOUT_S):
            yield
    except TimeoutError:
        raise ApiError(503, "Kafka or the pipeline did not answer in time.", code="unavailable") from None
