"""The services' own classes, joined by lists instead of Kafka, so that a seed decides all that happens."""

import asyncio
import random
from collections import defaultdict, deque
from types import SimpleNamespace

import orjson

from tailrace_agents.agent import Agent
from tailrace_agents.backends.base import Backend
from tailrace_agents.frames import FrameSender
from tailrace_agents.outlet import LaneOutlet
from tailrace_pipeline.checkpoints import Checkpoints, Commit
from tailrace_pipeline.cursor import Cursor
from tailrace_pipeline.outputs import Outputs
from tailrace_runtime.codec import decode_frame, encode
from tailrace_runtime.kafka.chunks import RawRecord, WholeRecord
from tailrace_runtime.kafka.outbox import Parcel
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.settings import EngineSettings, PipelineSettings
from tests.core.histories import END_OF_SEQUENCE, new_lane

_FRAME_FIELDS = {Topic.TOKENS: "entries", Topic.CLEAN: "events"}


class Topics:
    """One lane of each, and the pipeline's commit. To the services it stands for the cluster."""

    found = frozenset(Topic)

    def __init__(self, rng: random.Random):
        self.rng, self.records, self.commit = rng, defaultdict(list), None

    def append(self, topic, key, value):
        """Sometimes twice, as after a lost acknowledgement. Returns the first offset."""
        records = self.records[topic]
        offset = len(records)
        for _ in range(2 if self.rng.random() < 0.15 else 1):
            records.append(WholeRecord(key or b"", value, len(records), len(records), 0))
        return offset


class Reader:
    def __init__(self, topics, topic, lane):
        self._records = topics.records[topic]

    async def read_at(self, offset):
        return self._records[offset]


class Writer:
    """Writes only when it is told to, each topic in order. What it has not written dies with it."""

    backlog = 0

    def __init__(self, topics):
        self._topics, self._waiting, self._stuck = topics, defaultdict(deque), set()

    def send(self, topic, lane, value, key=None, *, then=None):
        self._waiting[topic].append(Parcel(value, key, on_written=then))

    def add_to_frame(self, topic, lane, json_list):
        self.send(topic, lane, encode({"v": 1, _FRAME_FIELDS[topic]: orjson.Fragment(json_list)}))

    def post(self, topic, lane, value, key=None):
        parcel = Parcel(value, key, written=asyncio.get_running_loop().create_future())
        self._waiting[topic].append(parcel)
        return parcel

    async def write(self, topic, lane, value, key=None):
        return await self.post(topic, lane, value, key).written

    async def flush(self, *topics):
        sent = [queue[-1] for topic, queue in self._waiting.items() if queue and topic in (topics or Topic)]
        while not all(parcel.has_left for parcel in sent):
            await asyncio.sleep(0)

    def write_some(self):
        rng = self._topics.rng
        for topic in sorted(self._waiting):
            # Topics fail apart, and for a while.
            if rng.random() < (0.1 if topic in self._stuck else 0.03):
                self._stuck ^= {topic}
            queue = () if topic in self._stuck else self._waiting[topic]
            for _ in range(min(len(queue), rng.choice([0, 1, 5, 30]))):
                parcel = queue.popleft()
                if parcel.withdrawn:
                    continue
                parcel.has_left = True
                offset = self._topics.append(topic, parcel.key, parcel.value)
                if parcel.written:
                    parcel.written.set_result(offset)
                if parcel.on_written:
                    parcel.on_written()


class Recital(Backend):
    """Says the tokens in a job's options, a few at each step."""

    async def start(self):
        self.running = []

    async def add(self, generations):
        self.running += generations

    def abort(self, generation):
        if generation in self.running:
            self.running.remove(generation)

    async def stop(self):
        self.running.clear()

    def step(self, rng):
        for generation in list(self.running):
            script = generation.job.engine_options["scripts"][generation.choice]
            self.outlet.tokens(generation, script[generation.position :][: rng.randint(1, 3)])
            if generation.position == len(script):
                self.abort(generation)
                self.outlet.end(generation, "stop")


class Engine:
    def __init__(self, number, topics, spawn):
        self.id, self._topics = f"engine-0-{number:012}", topics
        self.writer, self._read = Writer(topics), len(topics.records[Topic.REQUESTS])
        outlet = LaneOutlet(self.writer, None)
        outlet.frames = FrameSender(self.writer, self.id, 0)
        self.backend = Recital(
            EngineSettings(), SimpleNamespace(eos_token_ids=[END_OF_SEQUENCE], pooler=None), outlet
        )
        self._agent = Agent(self.id, self.backend, outlet, topics, spawn)

    def read(self):
        records = self._topics.records[Topic.REQUESTS]
        for record in records[self._read :]:
            if record.key == self.id.encode():
                self._agent.handle(record)
        self._read = len(records)


class Worker:
    """One life of a pipeline worker. It begins at the last checkpoint."""

    def __init__(self, topics, vocabulary):
        self._topics, self.writer = topics, Writer(topics)
        self.state, self._cursor = new_lane(vocabulary), Cursor()
        self._outputs = Outputs(PipelineSettings(), self.writer)
        self._checkpoints = Checkpoints(topics, 0, self._outputs, self.writer)
        self.checkpointing = None

    async def recover(self):
        if commit := self._topics.commit:
            snapshot, _ = await self._checkpoints.read_snapshot(commit)
            self.state.restore_ended(snapshot)
            for stream in snapshot.streams:
                self.state.restore_stream(stream)
            self._cursor = Cursor(commit.offset, snapshot.next_offset, snapshot.last_record)
            self._checkpoints.committed = commit.offset
        return self

    def read(self, count):
        for whole in self._topics.records[Topic.TOKENS][self._cursor.wanted :][:count]:
            record = RawRecord(whole.key, whole.value, whole.offset, whole.timestamp)
            if self._cursor.take(record):
                for entry in decode_frame(record.value, "entries"):
                    self.state.apply(entry)
            self._cursor.cover(record)
        assert not self.state.out.problems
        self._outputs.write_all(self.state.out, 0)
        self._outputs.abort_strays(self.state.out.strays)
        self.state.out.strays.clear()

    def begin_checkpoint(self, spawn):
        if self.checkpointing is None or self.checkpointing.done():
            self.checkpointing = spawn(self._checkpoints.write(self.state, self._cursor, self))

    async def commit(self, offset, note):
        """As Faust's consumer does for `Checkpoints`."""
        self._topics.commit = Commit(offset, note)
        return True
