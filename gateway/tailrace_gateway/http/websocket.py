"""The Responses API over a WebSocket. Its messages are answered one after another."""

import asyncio
import contextlib
import logging
import math
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from aiohttp import WSCloseCode, WSMsgType, web

from tailrace_gateway.api.common.errors import openai_error, unsupported
from tailrace_gateway.api.common.headers import PRIORITY
from tailrace_gateway.api.common.operations import JsonBody, Operation, Started
from tailrace_gateway.api.common.validation import parse
from tailrace_gateway.api.common.wire import encode
from tailrace_gateway.api.guarding.input import InputGuard
from tailrace_gateway.api.responses.create import ResponseCreator
from tailrace_gateway.api.responses.history import History
from tailrace_gateway.api.responses.items import Item
from tailrace_gateway.api.responses.renderer import ResponsesRenderer
from tailrace_gateway.api.responses.unstored import UnstoredResponses, check_call_outputs
from tailrace_gateway.errors import ApiError, gateway_failed
from tailrace_gateway.http.answers import unless_stalled
from tailrace_gateway.http.bodies import CHUNK_BYTES, read_json
from tailrace_gateway.http.incoming import CountedInput
from tailrace_gateway.http.middleware import CALLER, MEMORY, RequestMiddleware, note_labels
from tailrace_gateway.http.sse import LONG_STREAM_BYTES
from tailrace_gateway.http.starting import answering, start_stream
from tailrace_gateway.limits.pools import Hold, Share
from tailrace_gateway.offload import in_thread
from tailrace_gateway.retries import first_of
from tailrace_gateway.streams.feed import DISCONNECTED
from tailrace_gateway.streams.starter import StreamStarter
from tailrace_gateway.types import Caller, GenerationRequest
from tailrace_runtime.service.settings import GatewaySettings
from tailrace_schemas.api.responses import ResponseRequest, SocketMessage

log = logging.getLogger("tailrace.gateway")
MAX_WAITING_MESSAGES = 64
IDLE_TIMEOUT_S, CLOSE_TIMEOUT_S = 3600, 1
# This covers the headers of a message's frames, and the pings before it.
FRAMING_BYTES = 4096


@dataclass(frozen=True)
class ResponseSockets:
    settings: GatewaySettings
    middleware: RequestMiddleware
    input_guard: InputGuard
    creator: ResponseCreator
    starter: StreamStarter
    # This is the HTTP route that creates a response.
    operation: Operation
    stopping: asyncio.Event

    def route(self) -> web.RouteDef:
        return web.get(self.operation.path, self._handle, allow_head=False)

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        # Compressed messages could unpack to far more than their key may hold.
        socket = web.WebSocketResponse(
            timeout=CLOSE_TIMEOUT_S,
            max_msg_size=self.settings.max_body_bytes + 1,
            compress=False,
            decode_text=False,
        )
        if not socket.can_prepare(request):
            raise web.HTTPMethodNotAllowed(request.method, ["POST"])
        await socket.prepare(request)
        memory = self.creator.keyring.allowance(request[CALLER].key_name).memory
        with contextlib.closing(_Connection(self, request, socket, memory)) as connection:
            await first_of(connection.receive_all(), connection.answer_all(), connection.refuse_overflow())
        await socket.close(code=connection.close_code or WSCloseCode.OK)
        return socket


class _Connection:
    def __init__(self, parts: ResponseSockets, request: web.Request, socket: Any, memory: Share) -> None:
        if request.transport is None:
            raise ConnectionResetError
        self._parts, self._request, self._socket = parts, request, socket
        # A header applies to every message, but a socket's responses are neither resumable nor repeated.
        self._headers = {name: value for name in (PRIORITY,) if (value := request.headers.get(name))}
        self._team = request[CALLER].key_name
        self._input = CountedInput(request.transport, Hold(memory))
        self._waiting: deque[bytes] = deque()
        self._has_message = asyncio.Event()
        self._unstored = UnstoredResponses(memory)
        self.close_code: WSCloseCode | None = None

    def close(self) -> None:
        self._unstored.clear()

    async def receive_all(self) -> None:
        """Keep reading while a response runs, to answer pings and to notice that the client has left."""
        async for message in self._socket:
            if message.type not in (WSMsgType.TEXT, WSMsgType.BINARY):
                return
            if len(self._waiting) == MAX_WAITING_MESSAGES:
                text = f"A WebSocket may have {MAX_WAITING_MESSAGES} messages waiting."
                return await self._refuse_all(ApiError(429, text, code="rate_limit_exceeded"))
            self._waiting.append(message.data)
            self._has_message.set()

    async def refuse_overflow(self) -> None:
        await self._refuse_all(await self._input.overflow)

    async def answer_all(self) -> None:
        stopping = self._parts.stopping
        with contextlib.suppress(ConnectionError):
            while not self.close_code:
                self._has_message.clear()
                if not (self._waiting or stopping.is_set()):
                    await first_of(self._has_message.wait(), stopping.wait(), self._ping_while_idle())
                if self._waiting:
                    await self._answer(self._waiting.popleft())
                else:
                    self.close_code = (
                        WSCloseCode.SERVICE_RESTART if stopping.is_set() else WSCloseCode.GOING_AWAY
                    )

    async def _ping_while_idle(self) -> None:
        interval_s = self._parts.settings.keep_alive
        with contextlib.suppress(ConnectionError):
            for _ in range(math.ceil(IDLE_TIMEOUT_S / interval_s)):
                await asyncio.sleep(interval_s)
                await self._send(b"", WSMsgType.PING)

    async def _answer(self, data: bytes) -> None:
        request, message, has_failed = self._request, SocketMessage(), True
        self._input.memory.shrink(len(data) + FRAMING_BYTES)
        try:
            caller = await self._check_caller()
            with request[MEMORY]:
                body = await read_json(_chunks(data), self._parts.settings.max_body_bytes, caller.hold_memory)
                note_labels(request, body.fields)
                message = parse(SocketMessage, body.fields)
                started, history = await self._start(body, caller)
                with answering(started):
                    output = await self._stream(started, message.stream_id)
            last = started.stream.subscription.feed.last
            has_failed = last is None or last.is_error
            if body.fields.get("store") is False and not has_failed:
                self._unstored.keep(message.stream_id, started.stream.head.id, history, output)
        except ApiError as error:
            await self._refuse(error, message.stream_id)
        except ConnectionError:
            raise
        except Exception:
            log.exception("Could not answer", extra={"fields": {"path": request.path}})
            await self._refuse(gateway_failed(), message.stream_id)
        if has_failed:
            self._unstored.forget(message.previous_response_id)

    async def _check_caller(self) -> Caller:
        """A key may have been revoked since the last message."""
        try:
            caller = await self._parts.middleware.check_caller(self._request)
            if caller.key_name != self._team:
                raise ApiError(401, "This API key now belongs to another team.", code="invalid_api_key")
        except ApiError as error:
            if error.status in (401, 403):
                self.close_code = WSCloseCode.POLICY_VIOLATION
            raise
        return caller

    async def _start(self, body: JsonBody, caller: Caller) -> tuple[Started, History]:
        parts, body = self._parts, body._replace(fields=body.fields | {"stream": True})
        body, caller = await parts.input_guard.check(parts.operation, body, caller)
        asked = await body.parse(ResponseRequest)
        if asked.background:
            raise unsupported("background", "`background` is not supported over a WebSocket.")
        earlier, changes = self._unstored.history_after(asked.previous_response_id), asked.store is not False
        history = await parts.creator.gather(asked, body.weight, caller, changes=changes, earlier=earlier)
        check_call_outputs(asked, history)
        outcome = await parts.creator.respond(body, asked, history, caller, self._headers)
        if isinstance(outcome, GenerationRequest):
            outcome = await start_stream(parts.starter, outcome, caller, self._headers)
        assert isinstance(outcome, Started)
        return outcome, history

    async def _stream(self, started: Started, lane: str | None) -> list[Item]:
        """Send a response's events, and return its output."""
        subscription, renderer = started.stream.subscription, ResponsesRenderer(started.stream.head)
        start = b'{"stream_id":%b,' % encode(lane) if lane else b"{"
        text, rendered_bytes = renderer.opening(), 0
        try:
            while True:
                for event in text.split(b"\n\n")[:-1]:
                    await self._send(start + event.partition(b"\ndata: {")[2])
                if subscription.is_over:
                    return renderer.output
                while not (subscription.is_behind or subscription.is_over):
                    await subscription.wait(
                        min(subscription.feed.enforce_deadline(), self._parts.settings.keep_alive)
                    )
                    if not subscription.is_behind:
                        await self._send(b"", WSMsgType.PING)
                rendered_bytes += len(text)
                render = partial(
                    renderer.render_all, subscription.catch_up() if subscription.is_behind else []
                )
                text = await in_thread(render) if rendered_bytes > LONG_STREAM_BYTES else render()
                await asyncio.sleep(0)
        finally:
            if subscription.is_behind:
                subscription.cut_short = DISCONNECTED

    async def _refuse_all(self, error: ApiError) -> None:
        self.close_code = WSCloseCode.TRY_AGAIN_LATER
        with contextlib.suppress(ConnectionError):
            await self._refuse(error, None)

    async def _refuse(self, error: ApiError, lane: str | None) -> None:
        self._parts.middleware.note_refusal(self._request, error)
        detail = openai_error(error)["error"]
        detail["code"] = error.code or detail["type"]
        fields = {"stream_id": lane} if lane else {}
        await self._send(encode({"type": "error", "status": error.status, "error": detail, **fields}))

    async def _send(self, data: bytes, kind: WSMsgType = WSMsgType.TEXT) -> None:
        async with unless_stalled(self._request, self._parts.settings.stall_timeout):
            await self._socket.send_frame(data, kind)


async def _chunks(data: bytes) -> AsyncIterator[bytes]:
    for start in range(0, len(data), CHUNK_BYTES):
        yield data[start : start + CHUNK_BYTES]
