"""Engines die, freeze and run out."""

import openai
import pytest

from tailrace_runtime.kafka.chunks import CHUNK_BYTES
from tests.harness import Stack, wait_for
from tests.system.faults.audit import assert_unharmed, gauge
from tests.system.faults.clients import Clients
from tests.system.faults.scripts import KINDS, filler, make_scripts
from tests.system.faults.stacks import QUICK, busiest, frozen

# Long enough to be in flight still, however slowly the test gets to its fault.
LONG = make_scripts(tokens=150)


def start_on_one_engine(clients, scripts):
    """Returns the calls and their engine. One conversation stays on one engine."""
    for script in scripts:
        script.body["prompt_cache_key"] = "together"
    calls = [clients.start(script) for script in clients.rehearse(scripts)]
    for call in calls:
        call.wait_started(1)
    return calls, busiest(clients.stack, "engines")


def test_streams_go_on_from_their_last_token_on_another_engine(pairs, clients):
    large = filler(150)
    # As packed tokens, 5.3 bytes each, and with these options, it is larger than a Kafka record.
    large.body["messages"][0]["content"] = "mill " * 120_000
    large.body["engine_options"]["ballast"] = "x" * (CHUNK_BYTES // 2)
    calls, engine = start_on_one_engine(clients, [large, *LONG[:5]])
    engine.kill()
    records = assert_unharmed(clients)
    assert [records[call]["attempts"] for call in calls] == [2] * len(calls)
    assert any(record.headers for record in pairs.records("requests")), "No request was sent in parts"


def test_a_frozen_engine_that_wakes_after_it_was_replaced_does_no_harm(pairs, clients):
    endless = clients.rehearse([filler(400)])[0]
    calls, engine = start_on_one_engine(clients, [endless, LONG[KINDS.index("three choices")], LONG[1]])
    before = gauge(engine, "tailrace_engine_tokens_total")
    (other,) = set(pairs.engines) - {engine}
    with frozen(engine):
        wait_for(lambda: gauge(other, "tailrace_engine_choices"), "the streams to move")
    wait_for(lambda: not gauge(engine, "tailrace_engine_choices"), "the old attempts to be aborted")
    assert gauge(engine, "tailrace_engine_tokens_total") - before < 400
    records = assert_unharmed(clients)
    assert [records[call]["attempts"] for call in calls] == [2] * len(calls)


def test_streams_wait_for_an_engine_to_come_back(pairs, clients):
    calls, _ = start_on_one_engine(clients, LONG[2:4])
    for engine in pairs.engines:
        engine.kill()
    wait_for(lambda: not any(gateway.is_ready() for gateway in pairs.gateways), "the loss to be seen")
    late = clients.start(LONG[2], step_ms=0)
    pairs.engines[0].restart()
    records = assert_unharmed(clients)
    assert [records[call]["attempts"] for call in [*calls, late]] == [2, 2, 1]


@pytest.fixture(scope="module")
def impatient(broker, script_model, tmp_path_factory):
    """Three engines that give up on a back end that is stuck for a second."""
    with Stack(broker, tmp_path_factory.mktemp("impatient"), *QUICK, "--engine-wait", 1) as stack:
        stack.add_gateway(), stack.add_pipeline("--max-attempts", 2)
        for _ in range(3):
            stack.add_script_engine(script_model, "--progress-timeout", 1)
        stack.wait_ready()
        wait_for(lambda: gauge(stack.gateways[0], "tailrace_live_members") == 5, "all engines to be heard")
        yield stack


def test_a_request_that_keeps_killing_engines_is_given_up(impatient):
    client = openai.OpenAI(base_url=f"{impatient.url}/v1", api_key="unused")
    with pytest.raises(openai.InternalServerError, match="given up after 2 engines"):
        client.completions.create(
            model="m", prompt="Hi", user="fatal", extra_body={"engine_options": {"step_ms": 30_000}}
        )
    assert impatient.metrics_record(user="fatal")["attempts"] == 2
    # The SDK has not sent it again, so one engine is left.
    wait_for(lambda: sorted(str(engine.returncode) for engine in impatient.engines) == ["1", "1", "None"])


def test_with_no_engine_left_requests_get_a_clear_error(impatient):
    with Clients(impatient) as clients:
        running = clients.start(filler(10_000)).wait_started(3)
        for engine in impatient.engines:
            engine.kill()
        assert running.wait().end == "no_engine"
        wait_for(lambda: not impatient.gateways[0].is_ready())
        late = clients.start(filler(5)).wait()
    assert (late.status, late.end) == (503, "no_engine")
    record = impatient.metrics_record(running.id)
    assert (record["status"], record["error_code"]) == ("failed", "no_engine")
    # One event a token, between the role and the error.
    assert record["completion_tokens"] == running.events - 2
