"""Runs one background response. It has its id already, and so gets only one stream, or one run."""

import asyncio
import logging
from dataclasses import replace

from tailrace_gateway.api.common.operations import JsonBody
from tailrace_gateway.api.responses.create import ResponseCreator
from tailrace_gateway.api.responses.history import Histories
from tailrace_gateway.dispatch.launcher import DISPATCHER_FAILED, Launcher, caller_of
from tailrace_gateway.dispatch.lease import Lease
from tailrace_gateway.dispatch.limiter import Permit
from tailrace_gateway.errors import ApiError
from tailrace_gateway.retries import first_of, is_retryable, pause_after, retry_forever
from tailrace_gateway.storage.stored_stream import StoredStream
from tailrace_gateway.streams.owned import OwnedStream
from tailrace_gateway.streams.queue import WorkQueue
from tailrace_gateway.streams.stored_streams import StoredStreams
from tailrace_gateway.types import Queued
from tailrace_runtime.clock import now_ms
from tailrace_schemas.records.queue import QueueEntry
from tailrace_schemas.records.tokens import RECORDS_LOST, Failure

log = logging.getLogger("tailrace.dispatcher")
_EXPIRED = Failure(code="queue_expired", message="No engine began the response within 24 hours.", status=504)


class ResponseRunner:
    def __init__(
        self,
        launcher: Launcher,
        stored_streams: StoredStreams,
        queue: WorkQueue,
        creator: ResponseCreator,
        histories: Histories,
    ) -> None:
        self._launcher, self._stored_streams = launcher, stored_streams
        self._queue, self._creator, self._histories = queue, creator, histories

    async def run(self, lease: Lease, entry: QueueEntry, permit: Permit) -> None:
        """Return once the response has ended."""
        caller = caller_of(entry)
        settled = None
        while True:
            earlier = lease.claims.get(entry.id, {}).get(entry.id)
            if earlier and earlier != settled:
                settled = earlier
                if await retry_forever(self._stored_streams.outcome, entry.id, caller, earlier):
                    return
            if now_ms() < entry.expires:
                await first_of(permit.take(), asyncio.sleep((entry.expires - now_ms()) / 1000))
            try:
                if await self._try(lease, entry):
                    return
            except ApiError as error:
                await pause_after(error)

    async def _try(self, lease: Lease, entry: QueueEntry) -> bool:
        """Try once, and return whether the response has ended. Raise `ApiError` for a retryable failure."""
        if not (stream := await self._start_or_end(lease, entry)):
            return True
        try:
            await self._wait_for_end(entry, stream)
            return not stream.feed.failed_here
        finally:
            self._launcher.leave(stream)

    async def _wait_for_end(self, entry: QueueEntry, stream: OwnedStream) -> None:
        feed = stream.feed
        stream.subscription.skip_all()
        while not (feed.last or feed.is_absent):
            await stream.subscription.wait(feed.enforce_deadline())
        if feed.last:
            return
        # The stream ended before the pipeline read this dispatcher's `watched` entry, so read its result.
        stored = await retry_forever(self._stored_streams.outcome, entry.id, caller_of(entry), opens_by_ms=0)
        if stored and stored.events:
            feed.take_all(stored.events)
        if not feed.last:
            feed.fail(RECORDS_LOST)

    async def _start_or_end(self, lease: Lease, entry: QueueEntry) -> OwnedStream | None:
        stored = await self._stored_streams.find(entry.id, caller_of(entry))
        if not stored or stored.last:
            return None
        if stored.start.is_run:
            await self._creator.runs.run_queued(entry.id, _EXPIRED if now_ms() >= entry.expires else None)
            return None
        failure = _EXPIRED
        try:
            if now_ms() < entry.expires:
                size = stored.footprint + await self._histories.size_of(entry.id)
                async with self._launcher.body_slot(entry.key_name, size):
                    return await self._start(lease, entry, stored)
        except ApiError as error:
            if is_retryable(error):
                raise
            failure = error.as_failure()
        except Exception:
            log.exception("Could not start a response", extra={"fields": {"request_id": entry.id}})
            failure = DISPATCHER_FAILED
        self._queue.cancel_unopened(stored.start, failure)
        await self._queue.flush()
        return None

    async def _start(self, lease: Lease, entry: QueueEntry, stored: StoredStream) -> OwnedStream:
        start = stored.start
        assert start.queued is not None
        caller = self._launcher.authorize(caller_of(entry))
        self._launcher.check_served(entry.model)
        with self._launcher.hold_memory(entry.key_name, stored.footprint) as memory:
            caller = replace(caller, hold_memory=memory.grow, input_hits=start.input_hits)
            history = await self._histories.input_of(entry.id, caller)
            history.users = stored.users
            body = JsonBody(start.queued, stored.footprint)
            generation = await self._creator.prepare(body, caller, history)
            generation.queued = Queued(entry.expires, stream_id=entry.id)
            return await self._launcher.start(generation, caller, lease, entry.id)
