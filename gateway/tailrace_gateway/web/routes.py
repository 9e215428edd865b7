"""Carries the APIs' operations over HTTP."""

from functools import partial
from typing import Any

from aiohttp import web

from tailrace_gateway.api import RENDERERS
from tailrace_gateway.api.common.operations import Inquiry, Operation, Replay
from tailrace_gateway.errors import ApiError
from tailrace_gateway.streams.flight import DEADLINE, seconds_left
from tailrace_gateway.streams.hub import Hub
from tailrace_gateway.types import Caller, Order
from tailrace_gateway.web.bodies import Bodies
from tailrace_gateway.web.door import CALLER, STREAM_ID
from tailrace_gateway.web.sse import EventStream
from tailrace_runtime.codec import encode
from tailrace_schemas.tokens import Failure


class ApiRoutes:
    def __init__(self, hub: Hub, bodies: Bodies) -> None:
        self._hub, self._bodies = hub, bodies

    def route(self, operation: Operation) -> web.RouteDef:
        return web.route(operation.method, operation.path, partial(self._handle, operation))

    async def _handle(self, operation: Operation, request: web.Request) -> web.StreamResponse:
        body = await self._bodies.read(request) if operation.bodies else {}
        caller = request[CALLER]
        outcome = await operation.handler(
            Inquiry(caller, self._hub, body, request.match_info, request.query, request.headers)
        )
        if isinstance(outcome, Order):
            return await self._run(request, outcome, caller)
        if isinstance(outcome, Replay):
            return await self._replay(request, outcome)
        return json_response(outcome)

    async def _run(self, request: web.Request, order: Order, caller: Caller) -> web.StreamResponse:
        order.resumable = _wants_resumable(request)
        flight = await self._hub.streams.start(order, caller)
        subscription = flight.subscription
        try:
            request[STREAM_ID] = flight.head.id
            renderer = RENDERERS[order.api](flight.head)
            if order.stream:
                stream = EventStream(subscription, renderer, self._hub.settings, numbered=order.resumable)
                return await stream.send(request, flight.check)
            if order.background:
                return json_response(renderer.whole([]))
            await flight.until_end()
            if subscription.last and subscription.last[1] == "error":
                raise ApiError.from_failure(Failure.model_validate(subscription.last[2]))
            return json_response(renderer.whole(subscription.pending))
        finally:
            self._hub.streams.leave(flight)

    async def _replay(self, request: web.Request, replay: Replay) -> web.StreamResponse:
        start = replay.stored.start
        request[STREAM_ID] = start.head.id
        async with self._hub.kept.follow(replay.stored) as subscription:

            def check() -> float:
                if (left := seconds_left(start.deadline)) <= 0:
                    subscription.fail(DEADLINE)
                return left

            renderer = RENDERERS[start.head.api](start.head)
            stream = EventStream(
                subscription, renderer, self._hub.settings, numbered=start.resumable, skip=replay.skip
            )
            return await stream.send(request, check)


def _wants_resumable(request: web.Request) -> bool:
    value = request.headers.get("Tailrace-Resumable", "false").strip().lower()
    if value not in ("true", "false", "1", "0"):
        raise ApiError(400, "`Tailrace-Resumable` is `true` or `false`.", param="Tailrace-Resumable")
    return value in ("true", "1")


def json_response(body: dict[str, Any]) -> web.Response:
    return web.Response(body=encode(body), content_type="application/json")
