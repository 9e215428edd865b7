"""Checks the six promises of docs/architecture.md against what the clients saw and what the log holds."""

from collections import defaultdict

import orjson

from tailrace_schemas.records.ids import stream_address
from tests.simulation.machines import REQUEST_TIMEOUT_S
from tests.simulation.tool_loops import loop_problems, texts_up_to_each_call

QUEUED = ("background", "submission", "batch line", "queued loop")
# What a fault sets off, such as a timeout, may follow this much later.
AFTERMATH_S = 25
# After an outage of Kafka, timeouts and rebalances may keep new requests from starting for this long.
RECOVERY_S = 20
# A request that has not started by then fails.
START_WAIT_S = 55
MAX_ATTEMPTS = 3
# The log may take so many bytes for each stream, and so many more for each of its tokens.
BYTES_PER_STREAM, BYTES_PER_TOKEN = 10_000, 400


def broken_promises(calls, faults, log, tool_calls):
    """Yields the number of a promise, and how it was broken."""
    records = defaultdict(list)
    for value in sorted({record.value for record in log.records("tailrace.metrics")}):
        record = orjson.loads(value)
        # The record of a stream whose `opened` entry was lost has only the stream's id.
        records[record["custom_id"] or record["x_request_id"] or record["request_id"]].append(record)
    for call in calls:
        since = [fault for fault in faults if call.began <= fault.ended + AFTERMATH_S]
        during = [fault for fault in since if fault.began <= (call.ended or float("inf"))]
        if call.kind.endswith("loop"):
            accounts = loop_problems(call, records[call.name], tool_calls, _has_loss(since, "tokens"))
        else:
            accounts = _accounts(call, since, records[call.name] + records[call.id])
        for promise, problem in (*_answer(call), *_ending(call, during), *accounts):
            times = f"{call.began:.2f} to {call.ended or 0:.2f}"
            yield promise, f"{call.kind} {call.name} ({call.id}, at {call.gateway}, {times}): {problem}"
    topics = ("tailrace.tokens", "tailrace.clean", "tailrace.requests")
    size = sum(len(record.value) for topic in topics for record in log.records(topic))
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
        if not call.usage or script.tokens not in (None, call.usage["completion_tokens"]):
            yield 3, f"its usage is {call.usage}, for {script.tokens} tokens"
    elif not all(_is_start(text, script.expected.get(key, ""), script) for key, text in call.text.items()):
        yield 4, f"it got {call.text}, which does not begin {script.expected}"


def _is_start(text, whole, script):
    """An error lets out what the jail held, which may be half a character or the start of a marker."""
    options = script.fields["engine_options"]
    written = [] if script.is_guarded else texts_up_to_each_call(options.get("turns", [])) or options["text"]
    return any(one.startswith(text.rstrip("\ufffd")) for one in (whole, *written))


def _ending(call, faults):
    """Promises 4 and 5: every stream ends in time, and fails only for a reason that the manual gives."""
    if call.outcome is None:
        yield 5, "it never ended"
    elif call.kind not in QUEUED and call.ended - call.began > REQUEST_TIMEOUT_S:
        yield 5, f"it ended with {call.outcome}, after its deadline"
    elif not _is_explained(call, faults):
        yield 4, f"it ended with {call.outcome}"


def _is_explained(call, faults):
    at_its_gateway = {fault.kind for fault in faults if fault.target in (call.gateway, "kafka")}
    needs_its_gateway = call.kind in ("streamed", "unstreamed") or call.id is None
    has_restarted = any(kind.startswith(("kill", "stop")) for kind in at_its_gateway)
    match call.outcome:
        case "completed" | "hung up":
            return True
        case "broken":
            return needs_its_gateway and has_restarted
        case "shutting_down":
            return needs_its_gateway and "stop" in at_its_gateway
        case "gateway_lost":
            return needs_its_gateway and bool(at_its_gateway & {"freeze", "cut", "delay", "repeat", "outage"})
        case "too_many_attempts":
            # A gap in its tokens costs a stream an attempt, as a dead engine does.
            return sum(fault.target.startswith(("engine", "tokens")) for fault in faults) >= MAX_ATTEMPTS
        case "events_lost":
            return _has_loss(faults, "tokens", "clean", "requests")
        case "not_started" if call.kind == "loop" and not call.output:
            # Its row was inserted too late, and the client's retry found it. The next retry would run anew.
            return any(fault.target.startswith(("database", "gateway")) for fault in faults)
        case "not_started" if _kafka_is_out_until(call.began, faults) >= call.began + START_WAIT_S:
            return True
        case "not_started":
            # After a loss, only a worker can find that the stream is stuck, and it needs about 40 s for that.
            is_down = any(fault.target.startswith(("pipeline", "kafka")) for fault in faults)
            return is_down and _has_loss(faults, "tokens", "requests")
        case "unavailable":
            # Only a request that stores something needs the database.
            reaches = any(fault.target in ("database", call.gateway) for fault in faults)
            return reaches and call.kind in ("resumable", "background")
        case "budget_unavailable":
            targets = ("database", "pipeline", call.gateway)
            return call.kind not in QUEUED and any(fault.target.startswith(targets) for fault in faults)
        case "no_engine":
            # The gateway refused it at once, and the client's SDK would try again.
            # These clients also call a gateway that has just restarted, before its `/ready` passes.
            is_down = any(fault.target.startswith(("engine", "kafka")) for fault in faults)
            return call.id is None and (is_down or has_restarted)
    return False


def _kafka_is_out_until(since, faults):
    """Returns the first moment from `since` on at which the cluster has recovered from Kafka's outages."""
    for outage in sorted((one for one in faults if one.target == "kafka"), key=lambda one: one.began):
        if outage.began <= since:
            since = max(since, outage.ended + RECOVERY_S)
    return since


def _has_loss(faults, *targets):
    return any(fault.kind == "lost tail" and fault.target.startswith(targets) for fault in faults)


def _accounts(call, faults, records):
    """Promise 3: one record for each stream, which says what the client was told."""
    own = [record for record in records if record["request_id"] == call.id]
    if (
        not own
        and call.id
        and call.outcome not in ("broken", "unavailable", "budget_unavailable")
        and not _is_forgotten(call, faults)
    ):
        yield 3, f"it ended with {call.outcome}, and has no metrics record"
    # What lost records had decided cannot be known again, as docs/kafka.md says.
    lanes = [f"tokens[{stream_address(record['request_id']).tokens_lane}]" for record in records]
    if _has_loss(faults, *lanes):
        return
    billed = [
        one for one in records if one["status"] == "completed" and one["batch_id"] in (None, call.gateway)
    ]
    if len(own) > 1:
        yield 3, f"its metrics records differ: {own}"
    elif len(billed) > 1:
        yield 3, f"it was billed for {len(billed)} streams"
    elif own and call.outcome not in ("hung up", "broken", None):
        recorded = own[0]["error_code"] or own[0]["status"]
        if recorded not in (call.outcome, call.first_error) and not _may_differ(call, faults):
            yield 3, f"it was told {call.outcome}, but its record says {recorded}"
        elif call.outcome == "completed" and own[0]["completion_tokens"] != (call.usage or {}).get(
            "completion_tokens"
        ):
            yield 3, f"its usage is {call.usage}, but its record says {own[0]['completion_tokens']}"


def _is_forgotten(call, faults):
    """Nothing knows of a stream once Kafka has lost it, and the one process that knew of it has ended."""
    ended = {fault.target for fault in faults if fault.kind.startswith(("kill", "stop"))}
    knew = {"hung up": call.gateway, "shutting_down": call.gateway, "completed": "pipeline"}.get(call.outcome)
    has_ended = knew is not None and any(target.startswith(knew) for target in ended)
    return has_ended and _has_loss(faults, f"tokens[{stream_address(call.id).tokens_lane}]")


def miscounted(faults, log, database):
    """Promise 3: the database counts each metrics record once. Returns what differs."""
    tokens = {}
    for record in map(orjson.loads, (one.value for one in log.records("tailrace.metrics"))):
        tokens.setdefault(record["request_id"], record["prompt_tokens"] + record["completion_tokens"])
    total = "coalesce(sum(prompt_tokens + completion_tokens), 0)"
    with database.connect() as connection:
        rows, hours, still_open = (
            tuple(connection.exec_driver_sql(query).one())
            for query in (
                f"SELECT count(*), {total} FROM usage WHERE is_counted",
                f"SELECT coalesce(sum(requests), 0), {total} FROM usage_hours",
                "SELECT count(*), min(id) FROM usage WHERE status IN ('waiting', 'running')",
            )
        )
    if not (len(tokens), sum(tokens.values())) == rows == hours:
        return f"metrics has {len(tokens), sum(tokens.values())}, the rows {rows} and the hours {hours}"
    # The row of a stream that Kafka has lost stays open until its deadline.
    return f"{still_open} are open" if still_open[0] and not _has_loss(faults, "tokens") else None


def _may_differ(call, faults):
    """An error of the gateway's own reaches the record only if the gateway lives to write it.

    A reader of a resumable stream gets `events_lost` for a gap in its own lane, while the stream goes on.
    """
    if call.kind == "resumable":
        return call.outcome == "events_lost"
    is_gateways = call.outcome in ("events_lost", "shutting_down", "not_started")
    return is_gateways and any(fault.target in (call.gateway, "kafka") for fault in faults)
