"""Gateways die, deadlines pass, and clients stop reading."""

import json
import signal
import socket
import threading
import time

import psutil
import pytest
from openai import InternalServerError, NotFoundError, OpenAI

from tests.harness import Stack, wait_for
from tests.integration.api.helpers import openai_client
from tests.system.faults.audit import assert_unharmed, gauge
from tests.system.faults.clients import Clients
from tests.system.faults.scripts import filler, make_scripts
from tests.system.faults.stacks import frozen


def test_a_killed_gateway_takes_only_its_ordinary_streams_with_it(pairs, clients):
    doomed, survivor = pairs.gateways
    scripts = clients.rehearse([filler(2000), *make_scripts(tokens=150)])
    ordinary = clients.start(scripts[0], gateway=doomed).wait_started()
    text = "The wheel turns 🛶. " * 20
    with OpenAI(base_url=f"{doomed.url}/v1", api_key="x") as client:
        options = {"engine_options": {"text": text, "step_ms": 25}}
        background = client.responses.create(model="m", input="Go.", background=True, extra_body=options)
    resumable = [clients.start(script, resumable=True, gateway=doomed) for script in scripts[1:]]
    for call in resumable:
        call.wait_started(1)
    doomed.kill()

    records = assert_unharmed(clients, may_be_cut=True)
    assert [(call.end, call.gateway) for call in resumable] == [("done", survivor)] * len(resumable)
    assert (ordinary.end, records[ordinary]["error_code"]) == ("cut", "gateway_lost")
    assert records[ordinary]["completion_tokens"] >= ordinary.events - 1
    assert pairs.metrics_record(background.id)["status"] == "completed"
    with OpenAI(base_url=f"{survivor.url}/v1", api_key="x") as client:
        assert client.responses.retrieve(background.id).output_text == text
    wait_for(lambda: not sum(gauge(engine, "tailrace_engine_choices") for engine in pairs.engines))


@pytest.fixture
def late_engine(new_stack, script_model):
    """The only engine of the model `late`. It is frozen, and a service that starts now has not heard it."""
    new_stack.add_script_engine(script_model), new_stack.add_pipeline()
    late = new_stack.add_script_engine(script_model, "--served-model-name", "late")
    new_stack.wait_ready()
    with frozen(late):
        # A new service reads the beats of the last 2.5 s.
        time.sleep(3)
        yield late


def test_a_new_gateway_denies_no_model_before_it_has_heard_every_engine(new_stack, late_engine):
    gateway = new_stack.add_gateway("--engine-wait", 2).wait_ready()
    threading.Timer(0.5, late_engine.signal, [signal.SIGCONT]).start()
    with openai_client(gateway.url) as client:
        assert client.models.retrieve("late").id == "late"
        with pytest.raises(NotFoundError):
            client.models.retrieve("never")


def test_a_new_gateway_queues_a_background_response_for_an_engine_that_is_late(new_stack, late_engine):
    new_stack.add_dispatcher().wait_ready()
    gateway = new_stack.add_gateway().wait_ready()
    threading.Timer(0.5, late_engine.signal, [signal.SIGCONT]).start()
    with openai_client(gateway.url) as client:
        queued = client.responses.create(model="late", input="Go.", background=True)
        assert queued.status == "queued"
        assert new_stack.metrics_record(queued.id)["status"] == "completed"
        with pytest.raises(NotFoundError):
            client.responses.create(model="never", input="Go.", background=True)


def test_a_gateway_that_starts_while_a_models_engines_are_down_does_not_deny_it(new_stack, late_engine):
    gateway = new_stack.add_gateway("--engine-wait", 0).wait_ready()
    with openai_client(gateway.url) as client:
        with pytest.raises(NotFoundError):
            client.completions.create(model="never", prompt="Go.")
        with pytest.raises(InternalServerError) as raised:
            client.completions.create(model="late", prompt="Go.")
    assert (raised.value.status_code, raised.value.code) == (503, "no_engine")


def test_deadlines_hold_with_and_without_the_pipeline(pairs, broker, tmp_path):
    with Stack(broker, tmp_path, prefix=pairs.prefix) as hasty, Clients(hasty) as clients:
        hasty.add_gateway("--request-timeout", 2, "--heartbeat-timeout", 3).wait_ready()
        watched = clients.start(filler(10_000)).wait()
        alone = clients.start(filler(10_000)).wait_started()
        # The engine finishes this one too, and its client can fetch the answer later.
        resumable = clients.start(filler(50), step_ms=20, resumable=True).wait_started()
        with frozen(pairs.pipelines[0]), frozen(pairs.pipelines[1]):
            unstarted = clients.start(filler(10_000))
            # The engine finishes this one long before its client is told that it did not start.
            finished = clients.start(filler(3), step_ms=0)
            alone.wait(), unstarted.wait(), finished.wait(), resumable.wait()
        assert (watched.end, alone.end) == ("deadline_exceeded", "deadline_exceeded")
        assert (unstarted.status, unstarted.end) == (503, "not_started")
        assert (finished.status, finished.end) == (503, "not_started")
        record = pairs.metrics_record(completion_tokens=3, status="failed", timeout=30)
        assert (record["error_code"], record["finish_reason"]) == ("not_started", None)
        assert pairs.metrics_record(resumable.id)["status"] == "completed"
        for call in (watched, alone):
            record = pairs.metrics_record(call.id)
            assert (record["status"], record["error_code"]) == ("failed", "deadline_exceeded")
        wait_for(lambda: not sum(gauge(engine, "tailrace_engine_choices") for engine in pairs.engines))
        hasty.gateways[0].terminate()


def test_a_client_that_stops_reading_is_dropped_and_slows_no_other(pairs, clients):
    gateway = pairs.gateways[0]
    scripts = clients.rehearse(make_scripts(tokens=20))
    process = psutil.Process(gateway.pid)
    peak = before = process.memory_info().rss
    # Far more than the sockets' buffers hold, and too long to end by itself.
    body = json.dumps(filler(130_000, tokens_per_step=100).request(step_ms=50)).encode()
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
    with socket.socket() as deaf:
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        deaf.connect(("127.0.0.1", gateway.port))
        deaf.sendall(f"{head}X-Request-Id: deaf\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
        wait_for(lambda: gauge(gateway, "tailrace_gateway_streams"), "the stream to start")
        while gauge(gateway, "tailrace_gateway_streams"):
            for call in [clients.start(script, step_ms=5, gateway=gateway) for script in scripts]:
                assert call.wait().end == "done"
            peak = max(peak, process.memory_info().rss)
        record = pairs.metrics_record(x_request_id="deaf")
    assert (record["status"], record["error_code"]) == ("cancelled", "client_disconnected")
    assert peak - before < 48 << 20
    assert_unharmed(clients)
