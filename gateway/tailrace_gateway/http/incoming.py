"""Counts a WebSocket's bytes against its key as they arrive, since aiohttp reports only whole messages."""

import asyncio

from tailrace_gateway.errors import ApiError
from tailrace_gateway.limits.pools import Hold


class CountedInput(asyncio.Protocol):
    def __init__(self, transport: asyncio.Transport, memory: Hold) -> None:
        protocol = transport.get_protocol()
        assert isinstance(protocol, asyncio.Protocol)
        self._protocol, self.memory = protocol, memory
        # This gets the error when the key may hold no more. All later input is dropped.
        self.overflow: asyncio.Future[ApiError] = asyncio.get_running_loop().create_future()
        transport.set_protocol(self)

    def data_received(self, data: bytes) -> None:
        if self.overflow.done():
            return
        try:
            self.memory.grow(len(data))
        except ApiError as error:
            self.overflow.set_result(error)
        else:
            self._protocol.data_received(data)

    def eof_received(self) -> bool | None:
        return self._protocol.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self.memory.release()
        self._protocol.connection_lost(exc)

    def pause_writing(self) -> None:
        self._protocol.pause_writing()

    def resume_writing(self) -> None:
        self._protocol.resume_writing()
