"""A loopback SSE client that costs next to nothing while the clock runs: it parses the bytes later."""

import asyncio
import json
import time


class Connection(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.done = transport, asyncio.get_running_loop().create_future()
        self.received, self.first_token_s = bytearray(), None
        self.arrivals = []  # the time of each read, from the first token's on

    def post(self, body):
        self.started = time.perf_counter()
        self.transport.write(
            b"POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
            b"Content-Length: %d\r\n\r\n%s" % (len(body), body)
        )
        return self.done

    def data_received(self, data):
        self.received += data
        if self.arrivals:
            self.arrivals.append(time.perf_counter())
        elif b'"The' in data:
            self.arrivals.append(time.perf_counter())
            self.first_token_s = self.arrivals[0] - self.started
        if self.received.endswith(b"\r\n0\r\n\r\n") or self.received[9:12] != b"200":
            self.transport.close()

    def connection_lost(self, error):
        if not self.done.done():
            self.done.set_result(None)

    @property
    def finished(self):
        return b"data: [DONE]" in self.received[-100:] and b'"error"' not in self.received

    def answer(self):
        """The content and the call arguments, each joined up."""
        chunked = bytes(self.received).split(b"\r\n\r\n", 1)[1]
        lines = b"".join(chunked.split(b"\r\n")[1::2]).split(b"\n")
        deltas = [
            c["delta"]
            for line in lines
            if line.startswith(b"data: {")
            for c in json.loads(line[6:])["choices"]
        ]
        return (
            "".join(delta.get("content") or "" for delta in deltas),
            "".join(
                call["function"].get("arguments") or ""
                for delta in deltas
                for call in delta.get("tool_calls") or []
            ),
        )


async def connect(port):
    return (await asyncio.get_running_loop().create_connection(Connection, "127.0.0.1", port))[1]
