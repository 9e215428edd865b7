"""Records that are garbage, or come from a newer release."""

import base64
import json
import time

from tailrace_schemas.records.ids import StreamAddress, member_lane, new_stream_id
from tests.harness import wait_for
from tests.system.faults.audit import assert_unharmed
from tests.system.faults.scripts import filler, make_scripts

GARBAGE = [b"\xff\x00 not JSON", b"[]", b'{"v":2,"entries":[],"events":[]}', b'{"v":1}']
BAD_PARTS = {
    "tokens": b'{"v":1,"entries":[7,{"type":"new"},{"type":"step","t":1,"rows":[[]]},{"type":"opened"}]}',
    "clean": b'{"v":1,"events":[7,[],[[]]]}',
    "requests": b'{"v":1,"type":"retry","id":7}',
    "heartbeats": b'{"v":1,"id":7,"role":"engine"}',
}


def dead_letters(stack):
    return {(one["topic"], base64.b64decode(one["value"])) for one in stack.values("dead-letters")}


def test_garbage_goes_to_dead_letters_while_streams_go_on(pairs, clients):
    clients.keep_busy(make_scripts(tokens=30))
    written = {(topic, value) for topic, bad in BAD_PARTS.items() for value in [*GARBAGE, bad]}
    for topic, value in written:
        for lane in range(1 if topic == "heartbeats" else 2):
            pairs.produce(topic, value, partition=lane)
    for topic in ("cluster", "snapshots", "models"):
        pairs.produce(topic, GARBAGE[0], key=b"unwanted", partition=0)
    wait_for(lambda: written <= dead_letters(pairs), "the dead letters")
    clients.wait_flowing()
    assert_unharmed(clients)
    assert all(service.is_ready() for service in pairs.services)


def test_fields_of_a_newer_release_are_ignored(pairs, clients):
    def newer(value):
        if isinstance(value, dict):
            # These are maps, whose keys are data and not fields.
            maps = ("logit_bias", "view")
            fields = {key: item if key in maps else newer(item) for key, item in value.items()}
            return fields | {"added_later": {"x": [1]}}
        return value

    before = dead_letters(pairs)
    call = clients.start(filler(20), step_ms=0).wait()
    record = next(one for one in pairs.records("requests") if call.id.encode() in one.value)
    request = newer(json.loads(record.value))
    lane = member_lane(record.key.decode())
    ids = [new_stream_id("chatcmpl-", StreamAddress(int(time.time() * 1000), lane, 0)) for _ in range(2)]

    request["opened"] |= {"id": ids[0], "confirms_delivery": False}
    pairs.produce("requests", json.dumps(request).encode(), key=record.key, partition=lane)
    opened = request["opened"] | {"id": ids[1], "engine": None}
    step = {"type": "step", "t": opened["t"], "engine": None, "rows": [[ids[1], 0, 0, 0, [100, 101, 102]]]}
    ended = {"type": "ended", "t": opened["t"], "id": ids[1], "attempt": 0, "choice": 0, "position": 3}
    frame = newer({"v": 1, "entries": [opened, newer(step), newer(ended | {"reason": "length"})]})
    pairs.produce("tokens", json.dumps(frame).encode(), partition=lane)
    pairs.produce("clean", json.dumps(newer({"v": 1, "events": []})).encode(), partition=0)
    beat = newer({"v": 1, "id": "router-0-0", "role": "router", "t": opened["t"]})
    pairs.produce("heartbeats", json.dumps(beat).encode())

    records = [pairs.metrics_record(stream_id) for stream_id in ids]
    assert [(one["status"], one["completion_tokens"]) for one in records] == [
        ("completed", 20),
        ("completed", 3),
    ]
    assert dead_letters(pairs) == before
