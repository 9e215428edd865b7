"""The core without Kafka, under repeats, lost frames, stale attempts and crashes."""

import random

import orjson
import pytest

from tailrace_runtime.encoding.records import encode
from tailrace_schemas.records.clean import CleanFrame
from tailrace_schemas.records.job import unpack_tokens
from tailrace_schemas.records.metrics import RequestMetrics
from tests.unit.core.histories import (
    END_OF_SEQUENCE,
    START,
    Observer,
    entry,
    new_lane,
    opened,
    restored,
    run,
    step,
)

PIECES = [
    "The tide turns at noon. ",
    "潮が満ちる 🌊 ",
    "THE EN",
    "<tool_",
    '<tool_call>\n{"name": "tide", "arguments": {"port": "Cork </tool_call> 港"}}\n</tool_call>',
    "\n\n",
    "THE END",
]
WRONG_TOKEN = 1000


class Attempt:
    """An engine's work on a stream. Once fenced, it goes on with tokens that nobody may see."""

    def __init__(self, stream, number, scripts, positions):
        self.stream, self.number, self.scripts, self.positions = stream, number, scripts, positions
        self.stale = False

    def advance(self, rng, t):
        rows, endings = [], []
        for choice, position in list(self.positions.items()):
            tokens = self.scripts[choice][position : position + rng.randint(1, 3)]
            self.positions[choice] = end = position + len(tokens)
            said = [WRONG_TOKEN] * len(tokens) if self.stale else tokens
            rows.append([self.stream["id"], self.number, choice, position, said, [[-1.5, []]] * len(said)])
            if end == len(self.scripts[choice]):
                del self.positions[choice]
                where = {"attempt": self.number, "choice": choice, "position": end}
                endings.append(entry("ended", self.stream, t, reason="stop", **where))
        return [step(t, *rows), *endings]


class World:
    def __init__(self, seed, tokenizer, vocabulary):
        self.rng, self.tokenizer, self.vocabulary = random.Random(seed), tokenizer, vocabulary
        self.log, self.attempts, self.scripts, self.cancelled = [], [], {}, set()
        self.streams, self.t = [], float(START)
        self.lane, self.offset, self.checkpoint = new_lane(vocabulary), 0, None
        self.observer, self.retries, self.crashes = Observer(), set(), 0

    def write(self, frame):
        self.log.append(encode(frame))
        if self.rng.random() < 0.15:
            self.log.append(self.rng.choice(self.log[-4:]))

    def open(self):
        rng = self.rng
        stream = opened(self.t, choices=rng.choice([1, 1, 3]), keep=rng.random() < 0.5)
        texts = [
            rng.choice(["", "<think>\nHigh or low?\n</think>\n\n"]) + "".join(rng.choices(PIECES, k=4))
            for _ in range(stream["choices"])
        ]
        scripts = [[*self.tokenizer.encode(text).ids, END_OF_SEQUENCE] for text in texts]
        self.streams.append(stream)
        self.scripts[stream["id"]] = scripts
        self.attempts.append(Attempt(stream, 0, scripts, dict.fromkeys(range(len(scripts)), 0)))
        self.write([stream, entry("accepted", stream, self.t, attempt=0)])

    def generate(self, *, lossy):
        if self.attempts:
            attempt = self.rng.choice(self.attempts)
            frame = attempt.advance(self.rng, self.t) if attempt.positions else []
            # A lost ending leaves no gap to see. Only the deadline would end that stream.
            if not (lossy and len(frame) == 1 and self.rng.random() < 0.03):
                self.write(frame)
            if not attempt.positions:
                self.attempts.remove(attempt)

    def fence(self, stream):
        self.write(
            [
                {
                    "type": "fenced",
                    "t": self.t,
                    "id": stream.id,
                    "attempt": stream.attempt,
                    "engine": "engine-1-next",
                    "reason": "died",
                }
            ]
        )

    def read(self, frames):
        for frame in self.log[self.offset : self.offset + frames]:
            for one in orjson.loads(frame):
                self.lane.apply(one)
            self.offset += 1
        assert not self.lane.out.problems

    def publish(self):
        CleanFrame(events=self.lane.out.events[0])
        commands, self.observer.commands = self.observer.take(self.lane).commands, []
        for _, command in commands:
            if (
                command["type"] == "retry"
                and (key := (command["id"], command["attempt"])) not in self.retries
            ):
                self.retries.add(key)
                self.retry(command)

    def retry(self, command):
        stream = next(stream for stream in self.streams if stream["id"] == command["id"])
        scripts, positions = self.scripts[stream["id"]], {}
        for choice, packed in command["generated"].items():
            positions[choice] = len(tokens := unpack_tokens(packed))
            assert list(tokens) == scripts[choice][: len(tokens)]
        for attempt in self.attempts:
            attempt.stale = attempt.stale or attempt.stream is stream
        self.attempts.append(Attempt(stream, command["attempt"], scripts, positions))

    def crash(self):
        self.crashes += 1
        self.offset, snapshot = self.checkpoint or (0, None)
        self.lane = restored(self.vocabulary, snapshot) if snapshot else new_lane(self.vocabulary)

    def turn(self):
        rng, live = self.rng, list(self.lane.streams.values())
        self.t += rng.random() * 20
        action = rng.random()
        if action < 0.04:
            self.open()
        elif action < 0.06 and live:
            self.fence(rng.choice(live))
        elif action < 0.065 and self.streams:
            self.cancelled.add((stream := rng.choice(self.streams))["id"])
            self.write([stream, entry("cancelled", stream, self.t, reason="client_disconnected")])
        elif action < 0.075 and self.streams:
            self.write([rng.choice(self.streams)])
        elif action < 0.1:
            self.crash()
        elif action < 0.13:
            self.publish()
            self.checkpoint = self.offset, encode(self.lane.snapshot(self.offset))
        elif action < 0.3:
            self.read(rng.randint(1, 30))
            if rng.random() < 0.8:
                self.publish()
        else:
            self.generate(lossy=True)

    def settle(self):
        for _ in range(5):
            while self.attempts:
                self.generate(lossy=False)
            for _ in range(2):
                self.read(len(self.log))
                self.publish()
                for stream in self.lane.streams.values():
                    if stream.broken:
                        self.fence(stream)


def undisturbed(vocabulary, stream, scripts):
    rows = [
        [stream["id"], 0, choice, 0, tokens, [[-1.5, []]] * len(tokens)]
        for choice, tokens in enumerate(scripts)
    ]
    endings = [
        entry("ended", stream, attempt=0, choice=choice, position=len(tokens), reason="stop")
        for choice, tokens in enumerate(scripts)
    ]
    return run(vocabulary, stream, step(START, *rows), *endings)[1]


def of_choice(events, choice):
    return [event for event in events if event[0] == choice and event[1] not in ("start", "jail", "done")]


@pytest.mark.parametrize("seed", range(20))
def test_faults_change_nothing_that_a_client_or_the_metrics_see(seed, tokenizer, vocabulary):
    world = World(seed, tokenizer, vocabulary)
    for _ in range(1200):
        world.turn()
    world.settle()

    seen = world.observer
    assert world.crashes and world.retries and not world.lane.streams
    assert set(seen.metrics) == {stream["id"] for stream in world.streams}
    for stream in world.streams:
        events, record = seen.events[stream["id"]], RequestMetrics(**seen.record(stream))
        assert [event[1] in ("done", "error") for event in events] == [False] * (len(events) - 1) + [True]
        assert events[-1][2]["usage"]["completion_tokens"] == record.completion_tokens
        assert seen.results.get(stream["id"]) == (encode(events) if stream["keep"] else None)
        if record.status == "cancelled":
            assert stream["id"] in world.cancelled
            continue
        expected = undisturbed(vocabulary, stream, world.scripts[stream["id"]])
        for choice in range(stream["choices"]):
            assert of_choice(events, choice) == of_choice(expected.events[stream["id"]], choice)
        for count in ("status", "completion_tokens", "reasoning_tokens", "tool_calls", "finish_reason"):
            assert getattr(record, count) == expected.record(stream)[count]
