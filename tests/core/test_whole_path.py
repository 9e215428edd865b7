"""From a flight's request to its reader's last event, while engines and workers die at any step."""

import asyncio
import random
from array import array

import orjson
import pytest

from tailrace_gateway.admission.keys import Keyring
from tailrace_gateway.admission.pools import Hold
from tailrace_gateway.models.loads import Loads
from tailrace_gateway.streams import event_log
from tailrace_gateway.streams.flight import Flight
from tailrace_gateway.streams.inbox import Inbox
from tailrace_gateway.streams.records import head_of, opening_records
from tailrace_gateway.streams.wiring import Wiring
from tailrace_gateway.types import Order
from tailrace_runtime.clock import now_ms
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.settings import GatewaySettings
from tailrace_schemas.job import Sampling
from tailrace_schemas.results import result_key
from tailrace_schemas.tokens import Fenced, Opened
from tests.core.histories import END_OF_SEQUENCE, PARSING, opened
from tests.core.parts import Engine, Reader, Topics, Worker, Writer
from tests.core.test_simulation import PIECES, undisturbed

UNCOMPARED = ("start", "jail", "logprobs", "done")


class Client:
    """Reads when it is told to, and else falls behind."""

    def __init__(self, world, scripts, keep):
        self.scripts, self.events, self.has_left, self._rng = scripts, [], False, world.rng
        fields = {"choices": len(scripts), "keep": keep, "engine": world.engine.id, "request": None}
        self.opened = Opened(**opened(now_ms(), **fields))
        order = Order("chat", "", None, [array("I", [1])], Sampling(max_tokens=999), PARSING, stream=True)
        order.n, order.engine_options = len(scripts), {"scripts": scripts}
        head = head_of(order, self.opened)
        self._records = opening_records(order, self.opened, head, self.opened.deadline, 1 << 20)
        self.flight = Flight(world.wiring, self.opened, head, world.allowance, Hold(world.allowance.memory))
        self.flight.subscription.sink = self._take
        self.submitting = world.spawn(self.flight.submit(self._records, in_background=False))

    def _take(self, events):
        if keeps_up := self._rng.random() < 0.7:
            self.events += map(list, events)
        return keeps_up

    def read(self):
        if self.flight.subscription.is_behind:
            self.events += self.flight.subscription.catch_up()


class World:
    def __init__(self, seed, tokenizer, vocabulary):
        self.rng, self._tokenizer, self._vocabulary = random.Random(seed), tokenizer, vocabulary
        self.topics, self.tasks, self.clients = Topics(self.rng), [], []
        settings, writer = GatewaySettings(), Writer(self.topics)
        self.wiring = Wiring(settings, Inbox(writer), Loads(), writer, writer)
        self.allowance = Keyring(settings).allowance(None)
        self._clean_read = self.engines = self.workers = 0

    def spawn(self, work):
        self.tasks.append(asyncio.create_task(work))
        return self.tasks[-1]

    async def replace_engine(self):
        self.engines += 1
        self.engine = Engine(self.engines, self.topics, self.spawn)
        await self.engine.backend.start()

    async def replace_worker(self):
        if self.workers and self.worker.checkpointing:
            self.worker.checkpointing.cancel()
        self.workers += 1
        self.worker = await Worker(self.topics, self._vocabulary).recover()

    def add_client(self):
        texts = ["".join(self.rng.choices(PIECES, k=4)) for _ in range(self.rng.choice([1, 1, 3]))]
        scripts = [[*self._tokenizer.encode(text).ids, END_OF_SEQUENCE] for text in texts]
        self.clients.append(Client(self, scripts, keep=self.rng.random() < 0.5))

    def fence_dead_engines(self):
        for stream in self.worker.state.streams.values():
            if stream.engine != self.engine.id:
                fence = Fenced(
                    t=now_ms(), id=stream.id, attempt=stream.attempt, engine=self.engine.id, reason="died"
                )
                self.worker.writer.add_to_frame(Topic.TOKENS, 0, orjson.dumps([fence.model_dump()]))

    async def work(self):
        rng = self.rng
        self.engine.read()
        self.engine.backend.step(rng)
        self.worker.read(rng.choice([0, 1, 20]))
        for writer in (self.wiring.writer, self.engine.writer, self.worker.writer):
            writer.write_some()
        clean = self.topics.records[Topic.CLEAN][self._clean_read :][: rng.choice([0, 1, 50])]
        self._clean_read += len(clean)
        self.wiring.inbox.take(clean)
        for client in self.clients:
            if rng.random() < 0.2:
                client.read()
        if rng.random() < 0.1:
            self.fence_dead_engines()
        await asyncio.sleep(0)

    async def turn(self):
        action, started = self.rng.random(), [client for client in self.clients if client.submitting.done()]
        if action < 0.04:
            self.add_client()
        elif action < 0.07 and len(started) == len(self.clients):
            # Only then, since a stream that no engine has opened would wait for the gateway's real timer.
            await self.replace_engine()
        elif action < 0.1:
            await self.replace_worker()
        elif action < 0.25:
            self.worker.begin_checkpoint(self.spawn)
        elif action < 0.26 and started:
            client = self.rng.choice(started)
            client.has_left = True
            client.flight.leave()
        await self.work()

    @property
    def is_quiet(self):
        ended = all(client.flight.subscription.is_over for client in self.clients)
        recorded = {record.key for record in self.topics.records[Topic.METRICS]}
        return ended and len(recorded) == len(self.clients) and not self.engine.backend.running


def said(events, choice):
    return [event for event in events if event[0] == choice and event[1] not in UNCOMPARED]


@pytest.mark.parametrize("seed", range(20))
async def test_deaths_change_nothing_that_a_client_sees(seed, tokenizer, vocabulary, monkeypatch):
    monkeypatch.setattr("tailrace_agents.agent.Reader", Reader)
    monkeypatch.setattr("tailrace_pipeline.checkpoints.Reader", Reader)
    monkeypatch.setattr(event_log, "BLOCK_BYTES", 200)
    world = World(seed, tokenizer, vocabulary)
    await world.replace_engine()
    await world.replace_worker()
    for _ in range(600):
        await world.turn()
    for _ in range(3000):
        if not world.is_quiet:
            await world.work()
    assert world.is_quiet and world.topics.commit and min(world.engines, world.workers) > 1

    for client in world.clients:
        stream_id, records = client.opened.id, world.topics.records
        client.submitting.result()
        (record,) = {record.value for record in records[Topic.METRICS] if record.key == stream_id.encode()}
        results = {
            record.value for record in records[Topic.RESULTS] if record.key == result_key(stream_id, "result")
        }
        assert len(results) == (1 if client.opened.keep else 0)
        if not client.has_left:
            expected = undisturbed(vocabulary, client.opened.model_dump(), client.scripts)
            for choice in range(len(client.scripts)):
                assert said(client.events, choice) == said(expected.events[stream_id], choice)
            _, kind, ending = client.events[-1]
            assert (kind, ending["usage"].items() <= orjson.loads(record).items()) == ("done", True)
            assert all(orjson.loads(result)["events"] == client.events for result in results)
        client.flight.close()
    assert (world.allowance.memory.held, world.allowance.streams.held, world.wiring.inbox.feeds) == (0, 0, {})
    for task in world.tasks:
        assert task.cancel() or task.cancelled() or task.exception() is None
