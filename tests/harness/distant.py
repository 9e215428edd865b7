"""A real broker behind a network that is slow, or drops idle connections."""

import asyncio
import contextlib
import threading
import time

from tests.harness.brokers import Broker
from tests.harness.ports import free_port


class DistantBroker(Broker):
    """`address` is direct, and `far` goes through a relay on loopback. Set the attributes at any time."""

    def __init__(self, folder):
        port, controller, self._behind, relay = (free_port() for _ in range(4))
        self.far = f"127.0.0.1:{relay}"
        self.reset()
        properties = {
            "listeners": f"PLAINTEXT://127.0.0.1:{port},CONTROLLER://127.0.0.1:{controller},"
            f"FAR://127.0.0.1:{self._behind}",
            "advertised.listeners": f"PLAINTEXT://127.0.0.1:{port},FAR://{self.far}",
            "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,FAR:PLAINTEXT",
            "controller.quorum.voters": f"1@127.0.0.1:{controller}",
        }
        super().__init__(folder, port, properties)
        self._closed = threading.Event()
        threading.Thread(target=asyncio.run, args=[self._serve(relay)], daemon=True).start()

    def reset(self):
        self.round_trip_s = 0
        # After so many idle seconds a connection passes nothing on, and neither side is told.
        self.idle_limit_s = float("inf")
        # What the relay has seen: packets to the broker, bytes from it, and bytes that it dropped.
        self.requests = self.bytes_received = self.bytes_dropped = 0

    def __exit__(self, *_):
        self._closed.set()
        self.kill()

    async def _serve(self, port):
        async with await asyncio.start_server(self._relay, "127.0.0.1", port):
            while not self._closed.is_set():
                await asyncio.sleep(0.1)

    async def _relay(self, from_client, to_client):
        used_at = time.monotonic()

        async def pump(source, sink):
            nonlocal used_at
            with contextlib.suppress(OSError), contextlib.closing(sink):
                while data := await source.read(1 << 20):
                    if time.monotonic() - used_at > self.idle_limit_s:
                        self.bytes_dropped += len(data)
                        continue
                    used_at = time.monotonic()
                    if source is from_client:
                        self.requests += 1
                        await asyncio.sleep(self.round_trip_s)
                    else:
                        self.bytes_received += len(data)
                    sink.write(data)
                    await sink.drain()

        with contextlib.suppress(OSError), contextlib.closing(to_client):
            from_broker, to_broker = await asyncio.open_connection("127.0.0.1", self._behind)
            await asyncio.gather(pump(from_client, to_broker), pump(from_broker, to_client))
