"""Kafka takes nothing for a while, and then goes on."""

import asyncio

import pytest

from tests.harness import Broker, Stack, wait_for
from tests.harness.calls import CHAT, call, chat, session
from tests.system.clusters.support import start
from tests.system.faults.audit import gauge
from tests.system.faults.stacks import frozen
from tests.system.stack.support import assert_serves

BOUND = 64 << 20


@pytest.fixture(scope="module")
def own_broker(tmp_path_factory):
    with Broker(tmp_path_factory.mktemp("paused")) as broker:
        yield broker.wait_ready()


async def test_unsent_work_is_bounded_and_goes_with_its_clients(own_broker, script_model, tmp_path):
    body = chat()
    body["engine_options"]["ballast"] = "x" * 500_000
    with Stack(own_broker, tmp_path, "--lanes", 1) as stack:
        gateway = start(stack, script_model).gateways[0]
        assert_serves(stack.url)
        with frozen(own_broker):
            async with session(stack.url) as client:
                calls = [asyncio.create_task(call(client, "POST", CHAT, body)) for _ in range(400)]
                while sum(one.done() for one in calls) < 400 - BOUND // 500_000:
                    await asyncio.sleep(0.1)
                assert BOUND * 0.9 < gauge(gateway, "tailrace_write_backlog_bytes") <= BOUND
                refusals = [one.result() for one in calls if one.done()]
                assert {(status, answer["error"]["code"]) for status, answer in refusals} == {
                    (503, "unavailable")
                }
                for one in calls:
                    one.cancel()
                await asyncio.wait(calls)
            wait_for(
                lambda: gauge(gateway, "tailrace_write_backlog_bytes") < 1 << 20, "the work to be dropped"
            )
        assert_serves(stack.wait_ready().url)
        # The one that was on its way may arrive, more than once.
        assert len({one["opened"]["id"] for one in stack.values("requests") if "opened" in one}) <= 3


async def test_a_request_whose_client_was_told_that_it_failed_never_runs(own_broker, script_model, tmp_path):
    with Stack(own_broker, tmp_path, "--lanes", 1, "--engine-wait", 0, "--heartbeat-timeout", 3) as stack:
        engine = start(stack, script_model).engines[0]
        # The request stays in the gateway if the freeze catches another write on its way. Then try again.
        for attempt in range(4):
            assert_serves(stack.url)
            wait_for(lambda n=attempt: len(stack.values("metrics")) > n, "the gateway's last entry")
            tokens = gauge(engine, "tailrace_engine_tokens_total")
            with frozen(own_broker):
                async with session(stack.url) as client:
                    status, answer = await call(
                        client, "POST", CHAT, chat(), headers={"X-Request-Id": "late"}
                    )
                # So that its own verdict cannot come first.
                stack.gateways[0].kill()
            assert (status, answer["error"]["code"]) == (503, "not_started")
            stack.gateways[0].restart()
            if "'late'" in repr(stack.wait_ready().values("requests")):
                break
        record = stack.metrics_record(x_request_id="late")
        assert (record["status"], record["error_code"], record["completion_tokens"]) == (
            "failed",
            "not_started",
            0,
        )
        assert gauge(engine, "tailrace_engine_tokens_total") == tokens
