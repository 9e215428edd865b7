"""HTTP requests to a simulated process. aiohttp's real server reads them, and writes its answers here."""

import asyncio
import json
from typing import NamedTuple

# In runs without a keys file, gateways ignore this.
KEY = "simulated"
LATENCY_S = 0.001


class Response(NamedTuple):
    # This is 0 if not even the headers came.
    status: int
    headers: dict
    body: bytes
    # The server ended the response, as opposed to its process ending or the client hanging up.
    is_whole: bool

    def json(self):
        return json.loads(self.body)


class _Socket(asyncio.Transport):
    """The server's end of one connection."""

    def __init__(self, server, client, ended, slow_until):
        super().__init__()
        self.received = []
        self._server, self._client, self._ended, self._slow_until = server, client, ended, slow_until
        self._protocol, self._is_closed = None, False
        server.at_exit[self._reset] = None

    def connect(self, request):
        if not self._server.accept:
            self._reset()
        elif not self._is_closed:
            self._protocol = self._server.accept()
            self._protocol.connection_made(self)
            self._protocol.data_received(request)

    def write(self, data):
        if not self._is_closed:
            self.received.append(bytes(data))

    def get_write_buffer_size(self):
        return 1 << 20 if self._server.time() < self._slow_until else 0

    def is_closing(self):
        return self._is_closed

    def close(self, is_whole=True):
        if not self._is_closed:
            self._reset(is_whole)
            if self._protocol:
                self._server.call_soon(self._protocol.connection_lost, None)

    def abort(self):
        self.close(is_whole=False)

    def pause_reading(self):
        pass

    resume_reading = pause_reading

    def _reset(self, is_whole=False):
        self._is_closed = True
        self._server.at_exit.pop(self._reset, None)
        self._client.call_later(LATENCY_S, lambda: self._ended.done() or self._ended.set_result(is_whole))


async def request(server, method, path, body=b"", headers=None, *, hang_up_after_s=None, slow_for_s=0):
    """It speaks HTTP/1.0, so that a body has no chunks, and ends with its connection."""
    if not server.accept:
        return Response(0, {}, b"", False)
    client = asyncio.get_running_loop()
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    fields = {"Host": "gateway", "Content-Length": len(body), "x-api-key": KEY} | (headers or {})
    head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    ended = client.create_future()
    socket = _Socket(server, client, ended, client.time() + slow_for_s)
    server.call_later(LATENCY_S, socket.connect, f"{method} {path} HTTP/1.0\r\n{head}\r\n".encode() + body)
    if hang_up_after_s:
        client.call_later(hang_up_after_s, lambda: ended.done() or ended.set_result(False))
    if not (is_whole := await ended):
        server.call_later(LATENCY_S, socket.abort)
    head, separator, body = b"".join(socket.received).partition(b"\r\n\r\n")
    if not separator:
        return Response(0, {}, b"", False)
    status, *lines = head.decode().split("\r\n")
    return Response(int(status.split()[1]), dict(line.split(": ", 1) for line in lines), body, is_whole)
