"""When an engine's steps go to its writer."""

import asyncio
import json

import pytest

from tailrace_agents.backends.base import RunningChoice
from tailrace_agents.transport.frames import FrameSender
from tailrace_agents.transport.reporter import LaneReporter
from tailrace_runtime.clock import BUSY_CHOICES


class Collector:
    def __init__(self):
        self.types = []

    def add_to_frame(self, topic, lane, entries):
        self.types += [entry["type"] for entry in json.loads(entries)]


class Engine:
    def __init__(self, streams, interval_s):
        self.sent = Collector()
        self.reporter = LaneReporter(self.sent, crash=None)
        self.reporter.frames = FrameSender(self.sent, "engine", interval_s)
        for number in range(streams):
            self.begin(number)

    def begin(self, number):
        self.reporter.begin(generation := RunningChoice(f"s{number}", 0, 0, None, []), 0)
        return generation

    async def step(self):
        """Returns how many steps have gone out."""
        for generation in self.reporter.running:
            self.reporter.tokens(generation, [1])
        await asyncio.sleep(0)
        return self.sent.types.count("step")


@pytest.mark.parametrize(("streams", "interval_s"), [(BUSY_CHOICES - 1, 1e9), (BUSY_CHOICES, 0)])
async def test_with_few_streams_or_no_interval_nothing_waits(streams, interval_s):
    engine = Engine(streams, interval_s)
    assert [await engine.step() for _ in range(3)] == [1, 2, 3]


async def test_a_first_token_or_an_end_takes_the_waiting_steps_along():
    engine = Engine(BUSY_CHOICES, 1e9)
    assert [await engine.step() for _ in range(3)] == [1, 1, 1]
    newcomer = engine.begin(BUSY_CHOICES)
    assert [await engine.step() for _ in range(2)] == [4, 4]
    engine.reporter.end(newcomer, "stop")
    assert await engine.step() == 6
    assert engine.sent.types[-1] == "ended"


async def test_a_step_goes_out_when_the_interval_has_passed():
    engine = Engine(BUSY_CHOICES, 0.05)
    await engine.step(), await engine.step()
    while len(engine.sent.types) < 2:
        await asyncio.sleep(0.01)
    assert engine.sent.types == ["step", "step"]
