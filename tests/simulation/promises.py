"""Checks the six promises of docs/architecture.md against what the clients saw and what the log holds."""

from collections import defaultdict

import orjson

from tests.simulation.machines import REQUEST_TIMEOUT_S

QUEUED = ("background", "submission", "batch line")
# What a fault sets off, such as a timeout, may follow this much later.
AFTERMATH_S = 25
MAX_ATTEMPTS = 3
# The log may take so many bytes for each stream, and so many more for each of its tokens.
BYTES_PER_STREAM, BYTES_PER_TOKEN = 8000, 400


def broken_promises(calls, faults, log):
    """Yields the number of a promise, and how it was broken."""
    records = defaultdict(set)
    for record in log.records("tailrace.metrics"):
        records[record.key.decode()].add(record.value)
    by_name = defaultdict(list)
    for values in records.values():
        record = orjson.loads(min(values))
        by_name[record["custom_id"] or record["x_request_id"]].append(record)
    for call in calls:
        near = [one for one in faults if one.began <= (call.ended or 1e9) and call.began <= one.ended + AFTERMATH_S]
        found = [*_answer(call), *_ending(call, near), *_accounts(call, near, records.get(call.id, ()), by_name[call.name])]
        for promise, problem in found:
            yield promise, f"{call.kind} {call.name} ({call.id}, at {call.gateway}, {call.began:.2f} to {call.ended or 0:.2f}): {problem}"
    size = sum(len(one.value or b"") for topic in ("tokens", "clean", "requests") for one in log.records(f"tailrace.{topic}"))
    if size > sum(BYTES_PER_STREAM + BYTES_PER_TOKEN * (call.script.tokens or 0) for call in calls):
        yield 6, f"the log has grown to {size} bytes"


def _answer(call):
    """Promises 1, 2 and 4: the text is the script's, however it was cut into steps and whatever died."""
    script = call.script
    for complaint in call.complaints:
        yield 2, complaint
    if call.outcome == "completed":
        if call.text != script.expected:
            yield 1, f"it got {call.text}, and not {script.expected}"
        if call.finishes != [script.finish] * script.fields.get("n", 1):
            yield 1, f"it finished with {call.finishes}"
        if script.tokens not in (None, call.usage["completion_tokens"]):
            yield 3, f"its usage is {call.usage}, for {script.tokens} tokens"
    elif not all(_is_start(text, script.expected.get(key, ""), script) for key, text in call.text.items()):
        yield 4, f"it got {call.text}, which does not begin {script.expected}"


def _is_start(text, whole, script):
    """An error lets out what the jail held, which may be half a character or the start of a marker."""
    written = script.fields["engine_options"]["text"]
    return any(one.startswith(text.rstrip("\ufffd")) for one in (whole, *written))


def _ending(call, near):
    """Promises 4 and 5: every stream ends in time, and fails only for a reason that the manual gives."""
    if call.outcome is None:
        yield 5, "it never ended"
    elif call.kind not in QUEUED and call.ended - call.began > REQUEST_TIMEOUT_S:
        yield 5, f"it ended with {call.outcome}, after its deadline"
    elif not _is_explained(call, near):
        yield 4, f"it ended with {call.outcome}"


def _is_explained(call, near):
    at_its_gateway = {fault.kind for fault in near if fault.target in (call.gateway, "kafka")}
    needs_its_gateway = call.kind in ("streamed", "unstreamed") or call.id is None
    match call.outcome:
        case "completed" | "hung up":
            return True
        case "broken":
            return needs_its_gateway and any(kind.startswith(("kill", "stop")) for kind in at_its_gateway)
        case "gateway_lost":
            return needs_its_gateway and bool(at_its_gateway & {"freeze", "cut", "delay", "outage"})
        case "too_many_attempts":
            return sum(fault.target.startswith("engine") for fault in near) >= MAX_ATTEMPTS
        case "events_lost":
            return _has_loss(near)
    return False


def _has_loss(near, topic=""):
    return any(fault.kind == "lost tail" and fault.target.startswith(topic) for fault in near)


def _accounts(call, near, values, of_the_call):
    """Promise 3: one record for each stream, which says what the client was told."""
    completed = [one for one in of_the_call if one["status"] == "completed" and one["batch_id"] in (None, call.gateway)]
    if len(completed) > 1:
        yield 3, f"it was billed for {len(completed)} streams"
    if len(values) > 1:
        yield 3, f"its metrics records differ: {values}"
    elif not values:
        if call.id and call.outcome != "broken":
            yield 3, f"it ended with {call.outcome}, and has no metrics record"
    elif call.outcome not in ("hung up", "broken"):
        record = orjson.loads(min(values))
        if (record["error_code"] or record["status"]) != call.outcome:
            yield 3, f"it was told {call.outcome}, but its record says {record['error_code'] or record['status']}"
        elif call.outcome == "completed" and record["completion_tokens"] != call.usage["completion_tokens"]:
            yield 3, f"its usage is {call.usage}, but its record says {record['completion_tokens']}"
