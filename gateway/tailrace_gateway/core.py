"""The gateway as its APIs see it (`ports.Core`)."""

import asyncio
import contextlib
import logging
import re
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import web

from tailrace_gateway.api import RENDERERS
from tailrace_gateway.errors import ApiError
from tailrace_gateway.models.catalog import Catalog
from tailrace_gateway.ports import Order, ServedModel, Stored
from tailrace_gateway.streams.flight import DEADLINE, Flight, Shared, seconds_left
from tailrace_gateway.streams.inbox import Subscription
from tailrace_gateway.streams.results.store import Store
from tailrace_gateway.web.bodies import Bodies
from tailrace_gateway.web.door import ALLOWANCE, ARRIVED_MS, STREAM_ID, client_request_id
from tailrace_gateway.web.sse import EventStream
from tailrace_runtime.clock import now_ms
from tailrace_runtime.codec import encode
from tailrace_runtime.errors import UserError
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.presence import Presence
from tailrace_runtime.service import Service
from tailrace_schemas.heartbeats import Heartbeat
from tailrace_schemas.ids import StreamAddress, member_lane, new_stream_id, stream_address
from tailrace_schemas.job import Job, pack_tokens
from tailrace_schemas.results import Head, Start
from tailrace_schemas.tokens import Cancelled, Failure, Opened, StreamEntry, Watched

log = logging.getLogger("tailrace.gateway")
LOOKUP_TIMEOUT_S = 30
PROMPT_START_TOKENS = 64
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")
_SHUTTING_DOWN = Failure(code="shutting_down", message="The gateway is shutting down.", status=503)


class GatewayCore:
    def __init__(
        self,
        service: Service,
        shared: Shared,
        presence: Presence,
        catalog: Catalog,
        store: Store,
        bodies: Bodies,
    ) -> None:
        self._service, self._shared, self._presence = service, shared, presence
        self._catalog, self._store, self._bodies = catalog, store, bodies
        self._settings = shared.settings
        self.flights: set[Flight] = set()

    async def body(self, request: web.Request) -> dict[str, Any]:
        return await self._bodies.read(request)

    def tenant(self, request: web.Request) -> str | None:
        return request[ALLOWANCE].name

    async def models(self) -> list[ServedModel]:
        return self._catalog.models()

    async def model(self, name: str) -> ServedModel:
        return await self._catalog.model(name)

    async def answer(self, request: web.Request, order: Order) -> web.StreamResponse:
        resumable = _wants_resumable(request)
        flight, head = self._prepare(request, order, resumable)
        subscription, introduced = flight.subscription, False
        try:
            start = None
            if flight.opened.keep:
                start = Start(
                    head=head,
                    deadline=flight.opened.deadline,
                    key_name=flight.opened.key_name,
                    resumable=resumable,
                    background=order.background,
                    context=order.context,
                )
            await flight.submit(_job(order), start, in_background=order.background)
            introduced = order.stream or order.background
            renderer = RENDERERS[order.api](head)
            if order.stream:
                stream = EventStream(subscription, renderer, self._settings, numbered=resumable)
                return await stream.send(request, flight.check)
            if order.background:
                return _json(renderer.whole([]))
            await flight.until_end()
            if subscription.last and subscription.last[1] == "error":
                raise ApiError.from_failure(Failure.model_validate(subscription.last[2]))
            return _json(renderer.whole(subscription.pending))
        finally:
            flight.leave(introduced=introduced)
            if subscription.last:
                self._close(flight)
            else:
                self._service.spawn(flight.see_out()).add_done_callback(lambda _: self._close(flight))

    async def stored(self, request: web.Request, stream_id: str) -> Stored | None:
        async with _lookup():
            stored = await self._store.get(stream_id)
        return stored if stored and stored.start.key_name == self.tenant(request) else None

    async def follow(self, request: web.Request, stored: Stored, skip: int) -> web.StreamResponse:
        start, inbox = stored.start, self._shared.inbox
        request[STREAM_ID] = start.head.id
        if stored.events is None:
            subscription = inbox.subscribe(start.head.id, joining=True)
            try:
                self._append(Watched(t=now_ms(), id=start.head.id, lane=inbox.lane))
                async with _lookup():
                    while not (subscription.next or subscription.absent or subscription.last):
                        await subscription.wait(LOOKUP_TIMEOUT_S)
                if subscription.next or subscription.last:
                    return await self._stream(request, start, subscription, skip)
            finally:
                inbox.unsubscribe(subscription)
            stored = await self._result(stored)
        finished = Subscription(start.head.id)
        finished.pending = list(stored.events or ())
        finished.last = finished.pending[-1]
        return await self._stream(request, start, finished, skip)

    async def cancel(self, stored: Stored) -> Stored:
        self._call_off(stored)
        return await self._result(stored)

    async def delete(self, stored: Stored) -> None:
        self._call_off(stored)
        async with _lookup():
            await self._store.delete(stored.start.head.id)

    def abandon_all(self) -> None:
        """At the end of a drain. Streams that need this gateway fail; others only lose a reader."""
        for flight in self.flights:
            if not flight.opened.detached:
                flight.give_up(_SHUTTING_DOWN)

    def _prepare(self, request: web.Request, order: Order, resumable: bool) -> tuple[Flight, Head]:
        if len(self.flights) >= self._settings.max_concurrent_requests:
            raise ApiError(429, "The gateway is full; try again shortly.", code="overloaded")
        choices, arrived = len(order.prompts) * order.n, request[ARRIVED_MS]
        engine = self._route(order, choices)
        address = StreamAddress(int(now_ms()), member_lane(engine.id), self._shared.inbox.lane)
        traceparent = request.headers.get("traceparent", "").strip().lower()
        detached = resumable or order.background
        opened = Opened(
            t=arrived,
            id=new_stream_id(order.id_prefix, address),
            api=order.api,
            model=order.model.name,
            model_hash=order.model.hash,
            choices=choices,
            prompt_tokens=sum(map(len, order.prompts)),
            parsing=order.parsing,
            needs=order.needs,
            deadline=arrived + self._settings.request_timeout * 1000,
            engine=engine.id,
            gateway=self._presence.id,
            detached=detached,
            keep=detached or order.store,
            view={name: True for name, value in order.view.items() if value is True},
            key_name=self.tenant(request),
            user=order.user,
            x_request_id=client_request_id(request),
            traceparent=traceparent if _TRACEPARENT.fullmatch(traceparent) else None,
        )
        head = Head(
            id=opened.id,
            api=order.api,
            model=opened.model,
            created=int(arrived / 1000),
            prompt_tokens=opened.prompt_tokens,
            choices=choices,
            view=order.view,
        )
        self.flights.add(flight := Flight(self._shared, opened, address.tokens_lane, request[ALLOWANCE]))
        request[STREAM_ID] = opened.id
        return flight, head

    def _route(self, order: Order, choices: int) -> Heartbeat:
        roster, model = self._presence.roster, order.model
        engines = roster.engines(model.name, model.hash, order.needs)
        if not engines and roster.engines(model.name, model.hash):
            message = f"No engine for this model has all that the request needs: {', '.join(order.needs)}."
            raise ApiError(400, message, code="unsupported_feature")
        if not engines:
            raise ApiError(503, "The last engine for this model has just left; try again.", code="no_engine")
        key = (
            order.conversation.encode()
            if order.conversation
            else order.prompts[0][:PROMPT_START_TOKENS].tobytes()
        )
        return self._shared.router.choose(engines, key, choices)

    def _close(self, flight: Flight) -> None:
        self.flights.remove(flight)
        flight.close()

    async def _stream(
        self, request: web.Request, start: Start, subscription: Subscription, skip: int
    ) -> web.StreamResponse:
        def check() -> float:
            if (left := seconds_left(start.deadline)) <= 0:
                subscription.fail(DEADLINE)
            return left

        renderer = RENDERERS[start.head.api](start.head)
        stream = EventStream(subscription, renderer, self._settings, numbered=start.resumable, skip=skip)
        return await stream.send(request, check)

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
        self._shared.writer.add_to_frame(Topic.TOKENS, address.tokens_lane, encode([entry.model_dump()]))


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


def _wants_resumable(request: web.Request) -> bool:
    value = request.headers.get("Tailrace-Resumable", "false").strip().lower()
    if value not in ("true", "false", "1", "0"):
        raise ApiError(400, "`Tailrace-Resumable` is `true` or `false`.", param="Tailrace-Resumable")
    return value in ("true", "1")


def _job(order: Order) -> Job:
    return Job(
        prompts=[pack_tokens(prompt) for prompt in order.prompts],
        n=order.n,
        sampling=order.sampling,
        constraint=order.constraint,
        engine_options=order.engine_options,
        priority=order.priority,
        cache_salt=order.cache_salt,
    )


def _json(body: dict[str, Any]) -> web.Response:
    return web.Response(body=encode(body), content_type="application/json")
