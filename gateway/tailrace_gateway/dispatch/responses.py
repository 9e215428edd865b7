"""One key's background responses in one lane. Each has its id already, and so only one stream."""

import asyncio
import logging
from dataclasses import replace
from functools import partial

from tailrace_gateway.admission.pools import Hold
from tailrace_gateway.api.common.operations import JsonBody
from tailrace_gateway.api.responses.create import prepare
from tailrace_gateway.api.responses.history import History
from tailrace_gateway.dispatch.context import Context, caller_of
from tailrace_gateway.dispatch.journal import Journal
from tailrace_gateway.dispatch.room import Place
from tailrace_gateway.dispatch.runner import claim
from tailrace_gateway.dispatch.waiting import first_of, may_pass, patiently, pause_after
from tailrace_gateway.errors import ApiError
from tailrace_gateway.offload import work_for
from tailrace_gateway.streams.flight import Flight
from tailrace_gateway.streams.results.stored import Stored
from tailrace_gateway.types import Queued
from tailrace_runtime.clock import now_ms
from tailrace_runtime.kafka.topics import Topic
from tailrace_schemas.queue import WorkOrder
from tailrace_schemas.tokens import RECORDS_LOST, Failure

log = logging.getLogger("tailrace.dispatcher")
LOOK_INTERVAL_S = 1
_EXPIRED = Failure(code="queue_expired", message="No engine began the response within 24 hours.", status=504)
_FAILED = Failure(code="server_error", message="The dispatcher failed; its log has the cause.")


class Responses:
    def __init__(self, context: Context, journal: Journal, key_name: str | None) -> None:
        self._context, self._hub, self._journal, self._key_name = context, context.hub, journal, key_name
        # An order that has come, or one that has gone.
        self.news: asyncio.Queue[WorkOrder] = asyncio.Queue()
        # By id, the oldest first.
        self._waiting: dict[str, WorkOrder] = {}

    async def run(self) -> None:
        work_for(self._key_name)
        async with self._context.backlog(self._key_name, self._see_through) as backlog:

            async def take_news() -> None:
                while order := await self.news.get():
                    if order.id not in self._journal.orders:
                        if self._waiting.pop(order.id, None):
                            backlog.discard(order.model, order.id)
                    elif order.id in self._journal.claims:
                        backlog.add_now(order.model, order.id)
                    else:
                        self._waiting[order.id] = order
                        backlog.add(order.model, order.id)

            async def expire() -> None:
                while True:
                    oldest = next(iter(self._waiting.values()), None)
                    if oldest and now_ms() >= oldest.expires:
                        del self._waiting[oldest.id]
                        if backlog.discard(oldest.model, oldest.id):
                            backlog.add_now(oldest.model, oldest.id)
                        await asyncio.sleep(0.01)
                    else:
                        await asyncio.sleep(LOOK_INTERVAL_S)

            await first_of(take_news(), expire())

    async def _see_through(self, response_id: str, place: Place) -> None:
        self._waiting.pop(response_id, None)
        if order := self._journal.orders.get(response_id):
            await first_of(self._end(order, place), self._until_withdrawn(response_id))
            self._journal.close_order(response_id)

    async def _until_withdrawn(self, response_id: str) -> None:
        while response_id in self._journal.orders:
            await asyncio.sleep(LOOK_INTERVAL_S)

    async def _end(self, order: WorkOrder, place: Place) -> None:
        kept, caller = self._hub.kept, caller_of(order)
        settled = None
        while True:
            earlier = self._journal.claims.get(order.id, {}).get(order.id)
            if earlier and earlier is not settled:
                settled = earlier
                if await patiently(kept.outcome, order.id, caller, earlier.opens_by):
                    return
            if now_ms() < order.expires:
                await first_of(place.take(), asyncio.sleep((order.expires - now_ms()) / 1000))
            try:
                if await self._try(order):
                    return
            except ApiError as error:
                await pause_after(error)

    async def _try(self, order: WorkOrder) -> bool:
        """Returns whether the response has ended. Raises `ApiError` for what may pass."""
        if not (flight := await self._start_or_end(order)):
            return True
        try:
            await self._hear_end(order, flight)
            return not flight.feed.failed_here
        finally:
            self._hub.streams.leave(flight)

    async def _hear_end(self, order: WorkOrder, flight: Flight) -> None:
        feed = flight.feed
        flight.subscription.skip_all()
        while not (feed.last or feed.is_absent):
            await flight.subscription.wait(feed.enforce_deadline())
        if feed.last:
            return
        # It was over before the pipeline heard that this dispatcher watches it, so only its result tells.
        stored = await patiently(self._hub.kept.outcome, order.id, caller_of(order), opens_by_ms=0)
        if stored and stored.events:
            feed.take_all(stored.events)
        if not feed.last:
            feed.fail(RECORDS_LOST)

    async def _start_or_end(self, order: WorkOrder) -> Flight | None:
        hub = self._hub
        stored = await hub.kept.find(order.id, caller_of(order))
        if not stored or stored.last:
            return None
        failure = _EXPIRED
        try:
            if now_ms() < order.expires:
                async with self._context.runner.turn(order.key_name, stored.footprint):
                    return await self._start(order, stored)
        except ApiError as error:
            if may_pass(error):
                raise
            failure = error.as_failure()
        except Exception:
            log.exception("Could not start a response", extra={"fields": {"request_id": order.id}})
            failure = _FAILED
        hub.queue.call_off(stored.start, failure)
        await hub.wiring.writer.flush(Topic.TOKENS)
        return None

    async def _start(self, waiting: WorkOrder, stored: Stored) -> Flight:
        hub, start = self._hub, stored.start
        assert start.queued is not None
        caller = self._context.runner.authorize(caller_of(waiting))
        if not hub.catalog.is_served(waiting.model):
            raise ApiError(503, "No engine serves the model just now.", code="no_engine")
        with Hold(hub.keyring.allowance(waiting.key_name).memory, stored.footprint) as memory:
            caller = replace(caller, hold_memory=memory.grow)
            history = History(start.context["input"], stored.footprint)
            order = await prepare(JsonBody(start.queued, stored.footprint), caller, hub, history)
            order.queued = Queued(waiting.expires, stream_id=waiting.id)
            return await hub.streams.start(order, caller, partial(claim, self._journal, hub, waiting.id))
