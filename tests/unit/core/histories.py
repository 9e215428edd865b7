"""Entries of a `tokens` lane, and a reader of what the core puts out."""

import orjson

from tailrace_pipeline.core.lane import LaneState
from tailrace_runtime.encoding.records import decode, encode, validate
from tailrace_runtime.encoding.runs import decode_runs, events_of
from tailrace_schemas.records.ids import StreamAddress, new_stream_id
from tailrace_schemas.records.job import Parsing, Tool
from tailrace_schemas.records.snapshots import Snapshot
from tailrace_schemas.records.tokens import Opened, Pointer

END_OF_SEQUENCE = 2
START = 1_800_000_000_000
ENGINE = "engine-0-first"
PARSING = Parsing(tool_parser="hermes", reasoning_parser="qwen3", tools=[Tool(name="tide")], stop=["THE END"])


def opened(t=START, **fields):
    defaults = {
        "id": new_stream_id("chatcmpl-", StreamAddress(int(t), 0, 0)),
        "api": "chat",
        "model": "m",
        "model_hash": "known",
        "prompt_tokens": 7,
        "parsing": PARSING,
        "deadline": t + 3_600_000,
        "engine": ENGINE,
        "request": Pointer(lane=0, offset=5),
    }
    return Opened(t=t, **defaults | fields).model_dump()


def step(t, *rows, engine=ENGINE):
    return {"type": "step", "t": t, "engine": engine, "rows": list(rows)}


def entry(kind, stream, t=START, **fields):
    return {"type": kind, "t": t, "id": stream["id"], **fields}


def new_lane(vocabulary):
    return LaneState({"known": vocabulary}.get)


def restored(vocabulary, snapshot):
    lane, snapshot = new_lane(vocabulary), validate(Snapshot, decode(snapshot))
    lane.restore_ended(snapshot)
    for state in snapshot.streams:
        lane.restore_stream(state)
    return lane


class Observer:
    """Keeps what lanes put out as Kafka would, and checks that whatever comes twice is identical."""

    def __init__(self):
        self.events, self.metrics, self.results, self.commands = {}, {}, {}, []

    def take(self, lane):
        out = lane.out
        for stream_id, sequence, *event in orjson.loads(encode(out.events[0])):
            events = self.events.setdefault(stream_id, [])
            assert 0 <= sequence <= len(events), "An event was skipped"
            if sequence == len(events):
                events.append(event)
            assert events[sequence] == event
        for record in out.metrics:
            assert self.metrics.setdefault(record["request_id"], encode(record)) == encode(record)
        for stream_id, result in out.results:
            history = [event for run in decode_runs(result) for event in events_of(run)]
            assert self.results.setdefault(stream_id, encode(history)) == encode(history)
        self.commands += out.commands
        for taken in (out.events[0], out.metrics, out.results, out.commands):
            taken.clear()
        return self

    def record(self, stream):
        return orjson.loads(self.metrics[stream["id"]])

    def said(self, stream, kind="text", choice=0):
        events = self.events[stream["id"]]
        return "".join(payload for index, name, payload in events if (index, name) == (choice, kind))

    def last(self, stream):
        return self.events[stream["id"]][-1][1:]


def run(vocabulary, *entries):
    lane = new_lane(vocabulary)
    for one in entries:
        lane.apply(one)
    return lane, Observer().take(lane)
