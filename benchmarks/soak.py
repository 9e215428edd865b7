"""Sends mixed traffic at a light, steady rate, and watches each service's memory.

    python -m benchmarks.soak [--minutes 10] [--rate 15]

Exits with 1 if a request fails, a stream stays open, or a service still grows in the second half.
"""

import argparse
import asyncio
import itertools
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp
import psutil

from tests.harness import Broker, Stack, wait_for
from tests.harness.models import make_script_model
from tests.system.faults.audit import gauge
from tests.system.faults.scripts import KINDS, make_script, words

MIB = 1 << 20
MOST_GROWTH_MIB = 5
SAMPLE_S = 5
# Enough to overflow the gateway's prompt cache, and of the run's own size, so that their memory is reused.
WARM_UP_PROMPTS, WARM_UP_BATCH = 20_000, 20


class Mix:
    def __init__(self, session):
        self._session, self._rng, self._serial = session, random.Random(1), itertools.count()
        self.kinds = [self.chat, self.completion, self.message, self.stored, self.background]
        self.kinds += [self.resumed, self.disconnected, self.deleted, self.refused]

    async def warm_up(self):
        await self._ask("POST", "/tokenize", {"model": "m", "prompt": self._prompt()})

    async def chat(self):
        script = make_script(self._rng.choice(KINDS), self._rng, 40)
        await self._ask("POST", "/v1/chat/completions", script.request(50) | {"messages": self._messages()})

    async def completion(self):
        await self._ask("POST", "/v1/completions", self._body(prompt=self._prompt(), logprobs=1))

    async def message(self):
        await self._ask("POST", "/v1/messages", self._body(messages=self._messages(), stream=True))

    async def stored(self):
        answer = await self._ask("POST", "/v1/responses", self._body(input=self._prompt()))
        await self._ask("GET", f"/v1/responses/{answer['id']}")

    async def background(self):
        body = self._body(input=self._prompt(), background=True, max_output_tokens=2000)
        answer = await self._ask("POST", "/v1/responses", body)
        await self._ask("POST", f"/v1/responses/{answer['id']}/cancel")

    async def resumed(self):
        await self._ask("GET", f"/v1/streams/{await self._break_off(resumable=True)}")

    async def disconnected(self):
        await self._break_off(resumable=False)

    async def deleted(self):
        await self._ask("DELETE", f"/v1/streams/{await self._break_off(resumable=True)}")

    async def refused(self):
        await self._ask("POST", "/v1/completions", self._body(model=self._prompt(1), prompt="x"), status=404)

    def _prompt(self, length=200):
        return f"{next(self._serial)} {words(self._rng, length)}"

    def _messages(self):
        return [{"role": "user", "content": self._prompt()}]

    def _body(self, **fields):
        limit = "max_output_tokens" if "input" in fields else "max_tokens"
        return {"model": "m", limit: 40, "engine_options": {"step_ms": 50}} | fields

    async def _ask(self, method, path, body=None, status=200):
        async with self._session.request(method, path, json=body) as response:
            text = await response.text()
            assert response.status == status, text[-200:]
            assert status > 200 or '"error":{' not in text, text[-200:]
            return await response.json() if response.content_type == "application/json" else None

    async def _break_off(self, *, resumable):
        body, headers = (
            self._body(messages=self._messages(), stream=True),
            {"Tailrace-Resumable": str(resumable)},
        )
        async with self._session.post("/v1/chat/completions", json=body, headers=headers) as response:
            response.raise_for_status()
            first = await response.content.readuntil(b"\n\n")
            response.close()
        return first.split(b'"id":"')[1].split(b'"')[0].decode()


async def soak(stack, minutes, rate):
    """Returns how the requests ended, and each service's resident MiB over time."""
    outcomes, memory = Counter(), {service: [] for service in stack.services}

    async def send(kind):
        try:
            await kind()
            outcomes["ok"] += 1
        except (AssertionError, aiohttp.ClientError, TimeoutError) as error:
            outcomes[f"{kind.__name__}: {error!r}"] += 1

    async with aiohttp.ClientSession(stack.url) as session, asyncio.TaskGroup() as tasks:
        mix = Mix(session)
        for _ in range(WARM_UP_PROMPTS // WARM_UP_BATCH):
            await asyncio.gather(*(mix.warm_up() for _ in range(WARM_UP_BATCH)))
        began_at = time.monotonic()
        for number, kind in zip(range(round(minutes * 60 * rate)), itertools.cycle(mix.kinds)):
            await asyncio.sleep(began_at + number / rate - time.monotonic())
            tasks.create_task(send(kind))
            if number % (SAMPLE_S * rate) == 0:
                for service, samples in memory.items():
                    samples.append(psutil.Process(service.pid).memory_info().rss / MIB)
    return outcomes, memory


def report(memory):
    """Prints the median of each tenth of the run. Returns the most that a service grew in the last five."""
    growths = []
    for role, samples in zip(("engine", "pipeline", "gateway"), memory.values(), strict=True):
        edges = [len(samples) * tenth // 10 for tenth in range(11)]
        medians = [
            statistics.median(samples[start : max(end, start + 1)])
            for start, end in itertools.pairwise(edges)
        ]
        growths.append(medians[-1] - medians[4])
        print(f"{role:9}", *(f"{mib:6.1f}" for mib in medians), f"MiB; second half {growths[-1]:+.1f}")
    return max(growths)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--rate", type=int, default=15, help="new streams a second")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        Broker(Path(folder, "broker")) as broker,
        Stack(broker.wait_ready(), folder) as stack,
    ):
        engine = stack.add_script_engine(make_script_model(Path(folder, "model")))
        pipeline, gateway = stack.add_pipeline(), stack.add_gateway()
        outcomes, memory = asyncio.run(soak(stack.wait_ready(), options.minutes, options.rate))
        print(dict(outcomes))
        growth = report(memory)
        gauges = {engine: "engine_choices", pipeline: "pipeline_streams", gateway: "gateway_streams"}
        wait_for(
            lambda: not any(gauge(one, f"tailrace_{name}") for one, name in gauges.items()),
            "streams to close",
        )
    return growth > MOST_GROWTH_MIB or set(outcomes) != {"ok"}


if __name__ == "__main__":
    sys.exit(main())
