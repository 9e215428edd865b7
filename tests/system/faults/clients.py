"""Clients that run beside a test, and note exactly what they were told."""

import asyncio
import itertools
import threading
import time
import uuid
from dataclasses import dataclass, field

import aiohttp
import orjson

from tests.harness.waiting import TIMEOUT, wait_for
from tests.system.faults.scripts import Answer, Script


@dataclass(eq=False)
class Call:
    """One request. `end` is `done`, `cut` (with its connection), `hung` or an error's code."""

    script: Script
    resumable: bool = False
    id: str | None = None
    gateway: object = None
    status: int | None = None
    end: str | None = None
    answer: Answer = field(default_factory=Answer)
    events: int = 0
    reconnects: int = 0
    # Why it had to be sent again before it was accepted.
    refusals: list = field(default_factory=list)
    began_at: float = field(default_factory=time.monotonic)
    heard_at: float | None = None
    longest_stall: float = 0

    def wait_started(self, events=2):
        wait_for(lambda: self.events >= events or self.end, "a stream to start", interval=0.01)
        assert not self.end, self.end
        return self

    def wait(self):
        wait_for(lambda: self.end, "a stream to end", 2 * TIMEOUT)
        return self


class Clients:
    """Like clients behind a load balancer, they try the next gateway if one is down or not serving yet."""

    def __init__(self, stack, step_ms=25, *, patient=False):
        """`patient` ones also ask again when a request did not start because of a long outage."""
        self.stack, self.step_ms, self.calls = stack, step_ms, []
        self._passing = {"unavailable", "shutting_down"} | (
            {"not_started", "request_stale"} if patient else set()
        )
        self._hung_after = (5 if patient else 1) * TIMEOUT
        self._turns, self._loops, self._stopping = itertools.count(), [], False
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._session = self._spawn(self._connect()).result()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._spawn(self._close()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def rehearse(self, scripts):
        """Notes what each script gives when nothing goes wrong."""
        for call in [self.start(script, step_ms=0) for script in scripts if not script.expected]:
            assert call.wait().end == "done" and call.answer.text, call
            call.script.expected = call.answer
        return scripts

    def start(self, script, *, resumable=False, step_ms=None, gateway=None):
        self.calls.append(call := Call(script, resumable))
        self._spawn(self._run(call, self.step_ms if step_ms is None else step_ms, gateway))
        return call

    def keep_busy(self, scripts, resumable=(False, True)):
        """Runs each script over and over until `finish`, so that a fault finds it in flight at any time."""
        for script, flag in itertools.product(self.rehearse(scripts), resumable):
            self.work_through(itertools.repeat((script, flag)))
        self.wait_flowing()

    def work_through(self, jobs):
        """Adds a client, which takes pairs of a script and whether it is resumable from an iterator."""

        async def work():
            for script, resumable in jobs:
                if self._stopping:
                    return
                self.calls.append(call := Call(script, resumable))
                await self._run(call, self.step_ms)
                if call.end != "done":
                    await asyncio.sleep(0.1)

        self._loops.append(self._spawn(work()))

    def wait_flowing(self):
        """Until every client is in a stream that began after this call."""
        now = time.monotonic()

        def flowing():
            running = [call for call in self.calls if not call.end]
            return running and all(call.began_at > now and call.events for call in running)

        wait_for(flowing, "streams to flow", interval=0.02)

    def finish(self):
        """Starts no more, and waits for all that run."""
        self._stopping = True
        for loop in self._loops:
            loop.result()
        self._loops, self._stopping = [], False
        return [call.wait() if not call.end else call for call in self.calls]

    def _spawn(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    async def _connect(self):
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())

    async def _close(self):
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._session.close()

    async def _run(self, call, step_ms, gateway=None):
        try:
            async with asyncio.timeout(self._hung_after):
                while not call.end:
                    running = [one for one in self.stack.gateways if one.returncode is None]
                    if gateway or running:
                        call.gateway = gateway or running[next(self._turns) % len(running)]
                        await self._try(call, step_ms)
                    if not call.end:
                        gateway = None
                        await asyncio.sleep(0.1)
        except TimeoutError:
            call.end = "hung"
        except Exception as error:
            call.end = repr(error)

    async def _try(self, call, step_ms):
        url = call.gateway.url
        if call.id:
            call.reconnects += 1
            headers = {"Last-Event-ID": str(call.events - 1)}
            request = self._session.get(f"{url}/v1/streams/{call.id}", headers=headers)
        else:
            headers = {"Tailrace-Resumable": str(call.resumable), "X-Request-Id": uuid.uuid4().hex}
            body = call.script.request(step_ms)
            request = self._session.post(f"{url}/v1/chat/completions", json=body, headers=headers)
        try:
            async with request as response:
                call.status = response.status
                if response.status == 200:
                    await self._read(call, response)
                else:
                    self._refused(call, (await response.json())["error"])
        except aiohttp.ClientConnectorError:
            return
        except aiohttp.ClientError:
            if not call.id:
                call.refusals.append("cut")
        if call.id and not (call.end or call.resumable):
            call.end = "cut"

    async def _read(self, call, response):
        rest = b""
        async for data in response.content.iter_any():
            now = time.monotonic()
            call.longest_stall, call.heard_at = max(call.longest_stall, now - (call.heard_at or now)), now
            *events, rest = (rest + data).split(b"\n\n")
            for event in events:
                number, _, payload = event.partition(b"data: ")
                if call.resumable and not number:
                    continue  # A keep-alive.
                assert not number or int(number[3:]) == call.events, f"{number} after {call.events} events"
                call.events += 1
                if payload == b"[DONE]":
                    call.end = "done"
                    return
                chunk = orjson.loads(payload)
                if "error" in chunk:
                    call.end = chunk["error"]["code"]
                    return
                call.id = chunk["id"]
                call.answer.add(chunk)

    def _refused(self, call, error):
        passing = error["code"] in self._passing or "No engine has joined yet" in error["message"]
        if call.status == 503 and (call.id or passing):
            call.refusals.append(error["code"])
        else:
            call.end = error["code"] or error["message"]
