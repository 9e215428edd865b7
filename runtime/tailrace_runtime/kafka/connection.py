"""One request at a time on a socket that aiokafka has connected and authenticated.

aiokafka's own path costs a task, a stream reader and a timer for each request, and every engine step
makes four. Every use of its private attributes is in `__init__`.
"""

import asyncio
import struct
from io import BytesIO
from typing import Any

from aiokafka import errors

from tailrace_runtime.errors import UserError
from tailrace_runtime.kafka import wire

REQUEST_TIMEOUT_S = 15
_CLIENT_ID = wire.string("tailrace")
_HEADER = struct.Struct(">ihhi")
_SIZE_AND_ID = struct.Struct(">ii")


class Connection(asyncio.Protocol):
    def __init__(self, handshake: Any) -> None:
        self._loop = asyncio.get_running_loop()
        self._versions = handshake._versions
        # Kept, because it closes the socket when it is collected.
        self._stream = handshake._writer
        handshake._read_task.cancel()
        handshake._reader = None
        self._transport = self._stream.transport
        self._transport.set_protocol(self)
        self._answer: asyncio.Future[bytes] | None = None
        self._parts: list[bytes] = []
        self._received = self._requests = 0
        self._asked_at = 0.0
        self._watchdog: asyncio.TimerHandle | None = None
        self.is_open = True
        for key, version in (wire.PRODUCE, wire.FETCH):
            if not self._versions[key][0] <= version <= self._versions[key][1]:
                self.close()
                raise UserError(
                    f"This broker lacks version {version} of Kafka's API {key}; 2.3 to 4.4 have it."
                )

    def exchange(self, api: tuple[int, int], body: bytes) -> asyncio.Future[bytes]:
        """The answer begins with its size and correlation id. Close the connection if you stop waiting."""
        assert self._answer is None
        self._requests = (self._requests + 1) & 0x7FFFFFFF
        header = _HEADER.pack(_HEADER.size - 4 + len(_CLIENT_ID) + len(body), *api, self._requests)
        self._transport.write(b"".join((header, _CLIENT_ID, body)))
        self._answer, self._asked_at = self._loop.create_future(), self._loop.time()
        self._watchdog = self._watchdog or self._loop.call_later(REQUEST_TIMEOUT_S, self._check)
        return self._answer

    async def send(self, request: Any) -> Any:
        """Any of aiokafka's requests, encoded and decoded by it."""
        prepared = request.prepare(self._versions)
        assert not prepared.FLEXIBLE_VERSION
        answer = await self.exchange((prepared.API_KEY, prepared.API_VERSION), prepared.encode())
        return prepared.RESPONSE_TYPE.decode(BytesIO(answer[wire.BODY :]))

    def close(self, why: str = "closed") -> None:
        if not self.is_open:
            return
        self.is_open = False
        self._transport.abort()
        if self._watchdog:
            self._watchdog.cancel()
        if self._answer and not self._answer.done():
            self._answer.set_exception(errors.KafkaConnectionError(f"the connection was {why}"))

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        if self._parts and len(self._parts[0]) < wire.BODY:
            data = self._parts.pop() + data
        self._parts.append(data)
        if self._received < wire.BODY:
            return
        size, request = _SIZE_AND_ID.unpack_from(self._parts[0])
        if self._answer is None or request != self._requests or self._received > size + 4:
            self.close("out of step")
        elif self._received == size + 4:
            if not self._answer.done():
                self._answer.set_result(b"".join(self._parts))
            self._answer, self._parts, self._received = None, [], 0

    def connection_lost(self, exc: Exception | None) -> None:
        self.close("lost")

    def _check(self) -> None:
        self._watchdog = None
        if self._answer:
            if (left := self._asked_at + REQUEST_TIMEOUT_S - self._loop.time()) > 0.01:
                self._watchdog = self._loop.call_later(left, self._check)
            else:
                self.close(f"silent for {REQUEST_TIMEOUT_S} s")
