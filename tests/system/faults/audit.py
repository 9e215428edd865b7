"""Holds what clients got, and what the metrics topic says, against an undisturbed run."""

import contextlib
import json
import math
from collections import defaultdict

from prometheus_client.parser import text_string_to_metric_families

from tests.harness import get, wait_for


def gauge(service, name):
    """The sum of a Prometheus metric over its labels; NaN if the service does not answer."""
    status, text = get(f"{service.url}/metrics")
    if status != 200:
        return math.nan
    families = text_string_to_metric_families(text)
    return sum(sample.value for family in families for sample in family.samples if sample.name == name)


def distinct_records(stack, calls):
    """The distinct metrics records of each request on the topic, once those of `calls` are there."""
    found = defaultdict(set)

    def complete():
        for record in stack.records("metrics"):
            found[record.key.decode()].add(record.value)
        return all(call.id in found for call in calls if call.id)

    with contextlib.suppress(TimeoutError):
        wait_for(complete, timeout=60, interval=0.3)
    return {key: [json.loads(value) for value in values] for key, values in found.items()}


def problems(calls, records, *, may_be_cut=False):
    """`may_be_cut` allows a stream that is not resumable to end with its connection."""
    found = []
    for call in calls:
        if problem := _problem(call, records.get(call.id, []), may_be_cut):
            found.append(f"{call.id} ({call.script.kind}, resumable={call.resumable}) {problem}")
    return found


def _problem(call, records, may_be_cut):
    expected = call.script.expected
    if call.end != "done" and not (may_be_cut and call.end == "cut"):
        return f"ended with {call.end}"
    if not (call.answer == expected if call.end == "done" else call.answer.is_start_of(expected)):
        return f"got {call.answer}, not {expected}"
    if len(records) != 1:
        return f"has {len(records)} distinct metrics records: {records}"
    (record,) = records
    if call.end == "cut" and (record["status"], record["error_code"]) == ("cancelled", "gateway_lost"):
        return None if record["completion_tokens"] <= expected.usage["completion_tokens"] else f"has {record}"
    counts = {name: expected.usage[name] for name in ("prompt_tokens", "completion_tokens")}
    counts |= {"status": "completed", "tool_calls": int(call.script.kind == "tool call")}
    return None if counts.items() <= record.items() else f"has {record}, not {counts}"


def assert_unharmed(clients, *, may_be_cut=False):
    """Finishes the clients' streams, and returns the metrics record of each."""
    calls = clients.finish()
    records = distinct_records(clients.stack, calls)
    found = problems(calls, records, may_be_cut=may_be_cut)
    assert not found, f"{len(found)} problems in {len(calls)} streams:\n" + "\n".join(found[:10])
    return {call: records[call.id][0] for call in calls}
