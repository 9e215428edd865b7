"""How the stack's cost and pace change with load, on `script` engines with default settings.

    python -m benchmarks.scaling [bandwidth pace streams length prompts idle fleet]

CPU is that of gateway, pipeline and broker together. Keep the machine otherwise idle.
"""

import argparse
import asyncio
import json
import random
import resource
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import psutil
import uvloop
from tokenizers import Tokenizer

from benchmarks.peers.load import Connection
from tests.harness import Broker, Stack
from tests.harness.models import make_script_model
from tests.system.faults.audit import gauge

STEP_MS = 20
PROSE = "The river ran past the old mill, and the people of the town would often walk there in the evening. "


class TimedConnection(Connection):
    def connection_made(self, transport):
        super().connection_made(transport)
        self.times = []

    def data_received(self, data):
        self.times.append(time.perf_counter())
        super().data_received(data)


class Bench:
    def __init__(self, broker, stack, model):
        self.broker, self.stack, self.model = broker, stack, model
        self.tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))

    def processes(self, *, engines=False):
        services = self.stack.services if engines else [*self.stack.gateways, *self.stack.pipelines]
        return [psutil.Process(one.pid) for one in (self.broker, *services)]

    def cpu_seconds(self, **which):
        return sum(sum(process.cpu_times()[:2]) for process in self.processes(**which))

    def text(self, tokens):
        return self.tokenizer.decode(self.tokenizer.encode(PROSE * (tokens // 15 + 1)).ids[:tokens])

    async def post(self, body, number=0):
        gateways = self.stack.gateways
        port = int(gateways[number % len(gateways)].url.rpartition(":")[2])
        _, connection = await asyncio.get_running_loop().create_connection(TimedConnection, "127.0.0.1", port)
        await asyncio.wait_for(connection.post(body), 300)
        assert connection.finished, bytes(connection.received[-300:])
        return connection

    async def streams(self, count, tokens, step_ms=STEP_MS):
        """The connections, and the CPU µs per token. Every stream's text is checked."""
        text = self.text(tokens)
        bodies = [request(f"Stream {number}.", text, step_ms) for number in range(count)]
        before = self.cpu_seconds()
        connections = await asyncio.gather(*(self.post(body, number) for number, body in enumerate(bodies)))
        cost = (self.cpu_seconds() - before) / (count * (tokens + 1)) * 1e6
        assert all(connection.answer()[0] == text for connection in connections)
        return connections, round(cost, 1)

    async def median_cost(self, *load):
        return statistics.median([(await self.streams(*load))[1] for _ in range(3)])


def request(prompt, text, step_ms):
    messages = [{"role": "user", "content": prompt}]
    options = {"text": text, "step_ms": step_ms}
    return json.dumps(
        {"model": "m", "stream": True, "messages": messages, "engine_options": options}
    ).encode()


def gaps_ms(connections):
    gaps = [(b - a) * 1e3 for connection in connections for a, b in pairwise(connection.times[2:])]
    return {
        "gap_p50_ms": round(statistics.median(gaps), 1),
        "gap_p99_ms": round(statistics.quantiles(gaps, n=100)[-1], 1),
    }


async def idle(bench):
    await asyncio.sleep(5)
    before = bench.cpu_seconds(engines=True)
    await asyncio.sleep(20)
    return {
        "percent_of_a_core_with_the_engine": round((bench.cpu_seconds(engines=True) - before) / 20 * 100, 1)
    }


async def pace(bench):
    connections, _ = await bench.streams(256, 500)
    rates = [500 / (connection.times[-1] - connection.times[1]) for connection in connections]
    return {"streams": 256, "slowest_tokens_per_s": round(min(rates), 1), **gaps_ms(connections)}


async def bandwidth(bench):
    def sizes():
        return {topic: sum(len(record.value) for record in bench.stack.records(topic)) for topic in topics}

    topics = ("tokens", "clean", "snapshots")
    before = sizes()
    await bench.streams(256, 250)
    return {
        f"{topic}_bytes_per_token": round((size - before[topic]) / (256 * 251), 1)
        for topic, size in sizes().items()
    }


async def streams(bench):
    costs = {f"us_per_token_at_{count}": await bench.median_cost(count, 250) for count in (100, 1000)}
    running = asyncio.create_task(bench.streams(1024, 250))
    peak = 0
    while not running.done():
        peak = max(peak, sum(process.memory_info().rss for process in bench.processes()))
        await asyncio.sleep(0.2)
    await running
    return {**costs, "peak_mb_at_1024": peak >> 20}


async def length(bench):
    return {f"us_per_token_at_{tokens}": await bench.median_cost(8, tokens, 0) for tokens in (4000, 40_000)}


async def prompts(bench):
    """The pace of 64 streams while a new prompt of 128,000 tokens arrives each second."""
    words = [word for word in bench.tokenizer.decode(list(range(300, 9000))).split() if word.isalpha()]
    words = [word for word in words if len(bench.tokenizer.encode(f" {word}").ids) == 1]
    rng = random.Random(1)
    bodies = [request(" ".join(rng.choices(words, k=128_000)), "The", 0) for _ in range(20)]

    async def arrive(second, body):
        await asyncio.sleep(second + 0.5)
        return (await bench.post(body)).first_token_s * 1e3

    (connections, _), *first_tokens = await asyncio.gather(
        bench.streams(64, 1000), *map(arrive, range(20), bodies)
    )
    return {**gaps_ms(connections), "long_prompt_first_token_p50_ms": round(statistics.median(first_tokens))}


async def fleet(bench):
    """Eight engines, two gateways and two workers: at a GPU's pace, then as fast as the engines can go."""
    stack = bench.stack
    for _ in range(7):
        stack.add_script_engine(bench.model)
    stack.add_gateway()
    stack.add_pipeline()
    stack.wait_ready()
    await asyncio.sleep(3)

    def counts():
        steps = sum(gauge(engine, "tailrace_engine_steps_total") for engine in stack.engines)
        return steps, sum(gauge(worker, "tailrace_pipeline_records_total") for worker in stack.pipelines)

    figures = {}
    for name, tokens, step_ms in (("paced", 500, STEP_MS), ("overloaded", 2000, 0)):
        before = counts()
        connections, _ = await bench.streams(256, tokens, step_ms)
        steps, records = (after - earlier for after, earlier in zip(counts(), before, strict=True))
        figures[name] = {
            "records_per_step": round(records / steps, 2),
            "tokens_per_record": round(256 * tokens / records),
            **(gaps_ms(connections) if step_ms else {}),
        }
    return figures


# `fleet` adds processes, so it is last.
MEASUREMENTS = {
    measure.__name__: measure for measure in (bandwidth, pace, streams, length, prompts, idle, fleet)
}


async def measure_all(bench, names):
    # Long enough for the JVM to compile its hot paths.
    await bench.streams(16, 5000, 2)
    for name, measure in MEASUREMENTS.items():
        if name in names:
            print(name, json.dumps(await measure(bench)), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(MEASUREMENTS))
    names = parser.parse_args().names
    if unknown := set(names) - set(MEASUREMENTS):
        parser.error(f"no such measurement: {', '.join(unknown)}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = make_script_model(folder / "model")
        with Broker(folder / "kafka") as broker, Stack(broker.wait_ready(), folder) as stack:
            stack.add_script_engine(model)
            stack.add_pipeline()
            stack.add_gateway()
            uvloop.run(measure_all(Bench(broker, stack.wait_ready(), model), names))


if __name__ == "__main__":
    main()
