"""Writes one stream to one client.

While the client keeps up, the inbox's loop writes straight to the socket, and the request's own task sleeps.
When it does not, the events wait in the feed's log, and the task writes them as there is room.
"""

import asyncio
import logging
import time
from functools import partial

from aiohttp import HttpVersion11, web

from tailrace_gateway.http.answers import unless_stalled
from tailrace_gateway.http.middleware import CALLER
from tailrace_gateway.offload import in_thread
from tailrace_gateway.streams.feed import DISCONNECTED, Subscription
from tailrace_gateway.types import Renderer
from tailrace_runtime.clock import now_ms
from tailrace_runtime.events import error_event
from tailrace_runtime.service.settings import GatewaySettings
from tailrace_schemas.records.clean import Event
from tailrace_schemas.records.tokens import Failure

log = logging.getLogger("tailrace.gateway")
SSE_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
BUFFERED_BYTES = 64 << 10
# The inbox's loop renders at most this many events of a stream at a time, summed over its readers.
EVENTS_PER_DELIVERY = 512
# A response's final events repeat all of its output, so a stream beyond this size is rendered in a thread.
LONG_STREAM_BYTES = 16 << 20
LARGE_WRITE_BYTES = 1 << 20
FIRST_EVENTS_BYTES = 2048
_UNRENDERABLE = Failure(code="gateway_error", message="The gateway could not render this stream.")


class EventStream:
    def __init__(
        self,
        request: web.Request,
        subscription: Subscription,
        renderer: Renderer,
        settings: GatewaySettings,
        catching_up: asyncio.Lock,
    ) -> None:
        if request.transport is None:
            raise ConnectionResetError
        self._request, self._transport = request, request.transport
        self._subscription, self._renderer, self._settings = subscription, renderer, settings
        self._catching_up = catching_up
        self._chunked = request.version >= HttpVersion11
        self._numbered, self._skip = False, 0
        self._count = self._rendered_bytes = 0
        self._broken = False
        self._wrote_at = time.monotonic()

    async def send(self, *, numbered: bool, skip: int) -> web.StreamResponse:
        """Send the stream without its first `skip` SSE events."""
        self._numbered, self._skip = numbered, skip
        subscription, response = self._subscription, web.StreamResponse(headers=SSE_HEADERS)
        await self._open(response)
        subscription.sink = self._deliver
        try:
            while not (subscription.is_over or self._broken):
                wake_in = subscription.feed.enforce_deadline()
                if subscription.is_behind:
                    await self._catch_up()
                elif not subscription.feed.last:
                    await subscription.wait(min(wake_in, self._keep_alive()))
                if self._transport.is_closing():
                    raise ConnectionResetError
        finally:
            if self._broken or subscription.is_behind:
                subscription.cut_short = _UNRENDERABLE if self._broken else DISCONNECTED
            subscription.skip_all()
        async with unless_stalled(self._request, self._settings.stall_timeout):
            await response.write_eof()
        return response

    async def _open(self, response: web.StreamResponse) -> None:
        opening = self._renderer.opening()
        self._rendered_bytes = len(opening)
        self._hold(opening)
        await response.prepare(self._request)
        data = self._number(opening)
        if self._subscription.feed.log.json_bytes < FIRST_EVENTS_BYTES:
            # Render a short log at once, so a new stream's first token does not wait for old streams.
            data += self._render(self._subscription.catch_up())
        self._write(data)

    def _deliver(self, events: list[Event]) -> bool:
        """Write events as the subscription's sink, or return False to defer them. This runs per frame."""
        if (
            self._transport.get_write_buffer_size() > BUFFERED_BYTES
            or len(events) * len(self._subscription.feed.subscriptions) > EVENTS_PER_DELIVERY
            or self._rendered_bytes > LONG_STREAM_BYTES
        ):
            return False
        self._write(self._render(events))
        if self._broken:
            self._subscription.wake()
        return True

    async def _catch_up(self) -> None:
        async with unless_stalled(self._request, self._settings.stall_timeout):
            await self._request.writer.drain()
        if self._rendered_bytes > LONG_STREAM_BYTES:
            data = await in_thread(partial(self._render, self._subscription.catch_up()))
            self._hold(data)
            self._write(data)
            return
        async with self._catching_up:
            await asyncio.sleep(0)
            data = self._render(self._subscription.catch_up())
            self._write(data)
        self._hold(data)

    def _render(self, events: list[Event]) -> bytes:
        if self._broken:
            return b""
        if self._count < self._skip and events and events[-1][1] == "error":
            # After a loss, the client may have had more events than are left. It must still get the error.
            earlier = self._render(events[:-1])
            self._count = max(self._count, self._skip)
            return earlier + self._render(events[-1:])
        try:
            data = self._renderer.render_all(events)
        except Exception:
            fields = {"request_id": self._subscription.feed.id}
            log.exception("Cannot render a stream", extra={"fields": fields})
            self._broken = True
            data = self._renderer.render(*error_event(_UNRENDERABLE, now_ms()))
        self._rendered_bytes += len(data)
        return self._number(data) if self._numbered or self._skip else data

    def _number(self, data: bytes) -> bytes:
        """Number the SSE events, and omit those that the client already has."""
        if not (self._numbered or self._skip):
            return data
        first, events = self._count, data.split(b"\n\n")[:-1]
        self._count += len(events)
        return b"".join(
            b"id: %d\n%s\n\n" % (number, event) if self._numbered else event + b"\n\n"
            for number, event in enumerate(events, first)
            if number >= self._skip
        )

    def _hold(self, data: bytes) -> None:
        """Charge a large write to the key. Only events that echo the request or repeat the answer qualify."""
        if len(data) > LARGE_WRITE_BYTES:
            self._request[CALLER].hold_memory(len(data))

    def _keep_alive(self) -> float:
        """Send a keep-alive if one is due, and return the seconds until the next."""
        if (due_in := self._wrote_at + self._settings.keep_alive - time.monotonic()) > 0.001:
            return due_in
        if self._transport.get_write_buffer_size() <= BUFFERED_BYTES:
            self._write(self._renderer.keep_alive())
        return self._settings.keep_alive

    def _write(self, data: bytes) -> None:
        # An empty chunk would end the response.
        if data and not self._transport.is_closing():
            self._transport.write(b"%x\r\n%s\r\n" % (len(data), data) if self._chunked else data)
            self._wrote_at = time.monotonic()
