"""Writes one stream to one client.

While the client keeps up, the inbox's loop writes straight to the socket, and the request's own task sleeps.
When it does not, at most one stream's events wait unrendered, and the task writes them as there is room.
"""

import asyncio
import logging
import time
from collections.abc import Callable

from aiohttp import HttpVersion11, web

from tailrace_gateway.streams.inbox import Subscription
from tailrace_gateway.types import Renderer
from tailrace_runtime.settings import GatewaySettings
from tailrace_schemas.tokens import Failure

log = logging.getLogger("tailrace.gateway")
BUFFERED_BYTES = 64 << 10
EVENTS_PER_WRITE = 512
_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_UNRENDERABLE = Failure(code="gateway_error", message="The gateway could not render this stream.")


class EventStream:
    def __init__(
        self,
        subscription: Subscription,
        renderer: Renderer,
        settings: GatewaySettings,
        *,
        numbered: bool = False,
        skip: int = 0,
    ) -> None:
        self._subscription, self._renderer, self._settings = subscription, renderer, settings
        self._numbered, self._skip = numbered, skip
        self._count = 0
        self._wrote_at = time.monotonic()
        self.response = web.StreamResponse(headers=_HEADERS)

    async def send(self, request: web.Request, check: Callable[[], float]) -> web.StreamResponse:
        """`check` may end the subscription, and says in how many seconds it wants to be called again."""
        subscription = self._subscription
        await self.response.prepare(request)
        if (transport := request.transport) is None:
            raise ConnectionResetError
        self._transport, self._chunked = transport, request.version >= HttpVersion11
        try:
            self._write(self._frame(self._renderer.opening()))
            subscription.on_events = self._flush
            self._flush()
            while subscription.pending or not subscription.last:
                wake_in = check()
                if subscription.pending:
                    async with asyncio.timeout(self._settings.stall_timeout):
                        await request.writer.drain()
                    await asyncio.sleep(0)
                    self._flush()
                else:
                    await subscription.wait(min(wake_in, self._keep_alive()))
                if transport.is_closing():
                    raise ConnectionResetError
            async with asyncio.timeout(self._settings.stall_timeout):
                await self.response.write_eof()
        except TimeoutError:
            transport.abort()
            raise ConnectionResetError from None
        finally:
            subscription.on_events = subscription.wake
        return self.response

    def _flush(self) -> None:
        subscription = self._subscription
        events = subscription.pending
        if events and self._transport.get_write_buffer_size() <= BUFFERED_BYTES:
            render = self._renderer.render
            try:
                if len(events) == 1:
                    data = render(*events.pop())
                else:
                    data = b"".join([render(*event) for event in events[:EVENTS_PER_WRITE]])
                    del events[:EVENTS_PER_WRITE]
            except Exception:
                log.exception("Cannot render a stream", extra={"fields": {"request_id": subscription.id}})
                events.clear()
                subscription.last = None
                subscription.fail(_UNRENDERABLE)
                data = render(*events.pop())
            self._write(self._frame(data) if self._numbered or self._skip else data)
        if events or subscription.last:
            subscription.wake()

    def _frame(self, data: bytes) -> bytes:
        """Numbers SSE events, and leaves out those that the client has had."""
        if not (self._numbered or self._skip):
            return data
        first, events = self._count, data.split(b"\n\n")[:-1]
        self._count += len(events)
        return b"".join(
            b"id: %d\n%s\n\n" % (number, event) if self._numbered else event + b"\n\n"
            for number, event in enumerate(events, first)
            if number >= self._skip
        )

    def _keep_alive(self) -> float:
        """Returns the seconds until the next one is due."""
        if (due_in := self._wrote_at + self._settings.keep_alive - time.monotonic()) > 0.001:
            return due_in
        if self._transport.get_write_buffer_size() <= BUFFERED_BYTES:
            self._write(self._renderer.keep_alive())
        return self._settings.keep_alive

    def _write(self, data: bytes) -> None:
        if data and not self._transport.is_closing():
            self._transport.write(b"%x\r\n%s\r\n" % (len(data), data) if self._chunked else data)
            self._wrote_at = time.monotonic()
