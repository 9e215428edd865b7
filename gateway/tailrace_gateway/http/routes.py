"""Serves the APIs' operations over HTTP."""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from aiohttp import web

from tailrace_gateway.api import RENDERERS
from tailrace_gateway.api.common.operations import (
    ApiRequest,
    Download,
    JsonBody,
    Operation,
    Replay,
    Running,
    Sendable,
    Started,
    WholeAnswer,
)
from tailrace_gateway.api.guarding.input import InputGuard
from tailrace_gateway.api.idempotency import IDEMPOTENCY_KEY, Idempotency
from tailrace_gateway.errors import ApiError
from tailrace_gateway.http.answers import send_download, send_json
from tailrace_gateway.http.bodies import read_body
from tailrace_gateway.http.callers import read_timeout
from tailrace_gateway.http.middleware import CALLER, IS_REPEAT, MEMORY, MODEL_VERSION, STREAM_ID, note_labels
from tailrace_gateway.http.sse import SSE_HEADERS, EventStream
from tailrace_gateway.http.starting import answering, start_stream
from tailrace_gateway.http.uploads import RequestUpload
from tailrace_gateway.streams.feed import DEADLINE, Subscription
from tailrace_gateway.streams.starter import StreamStarter
from tailrace_gateway.streams.stored_streams import StoredStreams
from tailrace_gateway.types import GenerationRequest, IdempotencyKey
from tailrace_runtime.clock import now_ms
from tailrace_runtime.encoding.records import encode
from tailrace_runtime.service.settings import GatewaySettings
from tailrace_schemas.records.results import Head

# A stream fails this long before its client's timeout, or a tenth of that timeout if that is less.
MAX_TIMEOUT_MARGIN_S = 5


class ApiRoutes:
    def __init__(
        self,
        settings: GatewaySettings,
        input_guard: InputGuard,
        starter: StreamStarter,
        stored_streams: StoredStreams,
        idempotency: Idempotency,
    ) -> None:
        self._input_guard, self._idempotency = input_guard, idempotency
        self._settings, self._starter, self._stored_streams = settings, starter, stored_streams
        # However many readers are behind, only one catches up in each iteration of the event loop.
        self._catching_up = asyncio.Lock()

    def routes(self, operation: Operation) -> list[web.RouteDef]:
        handler = partial(self._handle, operation)
        return [web.route(operation.method, path, handler) for path in (operation.path, *operation.aliases)]

    async def _handle(self, operation: Operation, request: web.Request) -> web.StreamResponse:
        outcome = await self._perform(operation, request)
        if isinstance(outcome, Started):
            # The body and the generation request are freed. The stream accounts for the parts it keeps.
            request[MEMORY].release()
            with answering(outcome):
                return await self._answer(request, outcome)
        if isinstance(outcome, Replay):
            return await self._replay(request, outcome)
        if isinstance(outcome, WholeAnswer):
            return await self._send_whole(request, outcome)
        stall_timeout = self._settings.stall_timeout
        if isinstance(outcome, Download):
            return await send_download(request, outcome, stall_timeout)
        text = encode(outcome)
        return await send_json(request, iter([text]), len(text), request[CALLER], stall_timeout)

    async def _perform(self, operation: Operation, request: web.Request) -> Sendable:
        caller, body = request[CALLER], JsonBody({})
        upload = RequestUpload(request) if operation.uploads else None
        if operation.bodies and not upload:
            body = await read_body(request, self._settings.max_body_bytes, caller.hold_memory)
            note_labels(request, body.fields)
        action = f"{request.method} {request.path}"
        asked = ApiRequest(caller, body, request.match_info, request.query, request.headers, upload, action)
        if not (IDEMPOTENCY_KEY in request.headers and operation.starts_work):
            return await self._call(operation, asked)
        while True:
            found = await self._idempotency.look_up(operation, asked)
            if not isinstance(found, IdempotencyKey):
                request[IS_REPEAT] = True
                return found
            try:
                return await self._call(
                    operation, replace(asked, caller=replace(caller, idempotency_key=found))
                )
            except ApiError as error:
                # A copy that was faster may have taken the key, the conversation or the team's last slot.
                if error.stream_id or not await self._idempotency.is_taken(found):
                    raise

    async def _call(self, operation: Operation, request: ApiRequest) -> Sendable:
        if operation.bodies and not request.upload:
            body, caller = await self._input_guard.check(operation, request.body, request.caller)
            request = replace(request, body=body, caller=caller)
        outcome = await operation.handler(request)
        if isinstance(outcome, GenerationRequest):
            return await start_stream(self._starter, outcome, request.caller, request.headers)
        return outcome

    async def _answer(self, request: web.Request, started: Started) -> web.StreamResponse:
        stream = started.stream
        request[STREAM_ID] = stream.head.id
        if version := stream.model_version():
            request[MODEL_VERSION] = version
        if started.is_streamed:
            return await self._stream(request, stream.head, stream.subscription, numbered=started.resumable)
        if started.background:
            return await self._send_whole(request, WholeAnswer(stream.head, [[]], stream.head_bytes))
        # With an idempotency key, the SDK's retries join this stream.
        with _failing_after(
            None if IDEMPOTENCY_KEY in request.headers else read_timeout(request), request, stream
        ):
            choices = await stream.subscription.gather(stream.head.choices)
        # Each choice may echo its prompt.
        size = sum(stream.head_bytes + events.json_bytes for events in choices)
        return await self._send_whole(request, WholeAnswer(stream.head, choices, size))

    async def _send_whole(self, request: web.Request, whole: WholeAnswer) -> web.StreamResponse:
        request[STREAM_ID] = whole.head.id
        pieces = RENDERERS[whole.head.api](whole.head).whole(whole.choices)
        return await send_json(request, pieces, whole.size, request[CALLER], self._settings.stall_timeout)

    async def _replay(self, request: web.Request, replay: Replay) -> web.StreamResponse:
        start = replay.stored.start
        request[STREAM_ID] = start.head.id
        if request.method == "POST":
            # A queued response may wait for hours, so release the memory reserved for its freed body.
            request[MEMORY].release()
            request[MEMORY].grow(replay.stored.footprint)
        if request.method == "HEAD":
            return web.Response(headers=SSE_HEADERS)
        async with self._stored_streams.follow(replay.stored) as subscription:
            return await self._stream(request, start.head, subscription, start.resumable, replay.skip)

    async def _stream(
        self, request: web.Request, head: Head, subscription: Subscription, numbered: bool, skip: int = 0
    ) -> web.StreamResponse:
        renderer = RENDERERS[head.api](head)
        stream = EventStream(request, subscription, renderer, self._settings, self._catching_up)
        return await stream.send(numbered=numbered, skip=skip)


@contextlib.contextmanager
def _failing_after(timeout: float | None, request: web.Request, stream: Running) -> Iterator[None]:
    """Fail the stream just before the client's SDK times out, since the SDK would then retry it twice."""
    if timeout is None:
        yield
        return
    message = (
        f"The answer did not finish within the client's timeout of {timeout:g} s. "
        "Stream it, or raise the timeout."
    )
    margin = min(timeout / 10, MAX_TIMEOUT_MARGIN_S)
    seconds_left = timeout - margin - (now_ms() - request[CALLER].arrived_ms) / 1000
    failure = DEADLINE.model_copy(update={"message": message})
    timer = asyncio.get_running_loop().call_later(seconds_left, stream.give_up, failure)
    try:
        yield
    finally:
        timer.cancel()
