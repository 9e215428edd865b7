"""A stream that needs a feature never runs on an engine that lacks it."""

import json
import time

from tailrace_schemas.records.ids import StreamAddress, member_lane, new_stream_id
from tests.system.faults.scripts import filler


def test_an_engine_refuses_a_job_that_it_would_run_wrongly(pairs, clients):
    call = clients.start(filler(5), step_ms=0).wait()
    record = next(one for one in pairs.records("requests") if call.id.encode() in one.value)
    request, lane = json.loads(record.value), member_lane(record.key.decode())
    stream_id = new_stream_id("chatcmpl-", StreamAddress(int(time.time() * 1000), lane, 0))
    request["opened"] |= {"id": stream_id, "needs": ["telepathy"]}
    pairs.produce("requests", json.dumps(request).encode(), key=record.key, partition=lane)
    metrics = pairs.metrics_record(stream_id)
    assert (metrics["error_code"], metrics["completion_tokens"]) == ("no_engine", 0)
