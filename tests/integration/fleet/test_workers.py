"""`tailrace gateway --workers 3`."""

import asyncio
import signal
from collections import Counter

import psutil
import pytest

from tests.harness import Stack, get, run, wait_for
from tests.harness.calls import CHAT, call, chat, endless, first_chunk, session
from tests.system.faults.audit import gauge

WORKERS = 3
KEYS = """
[narrow]
key = "narrow"
max_concurrent_requests = 4
[rare]
key = "rare"
requests_per_minute = 5
[free]
key = "free"
"""
ANSWERED = 'tailrace_http_responses_total{route="/v1/chat/completions",status="200"}'


@pytest.fixture(scope="module")
def served(broker, script_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("workers")
    (folder / "keys.toml").write_text(KEYS)
    (folder / "routes.toml").write_text("[alias]\ntargets = { m = 1 }")
    files = ("--api-keys-file", folder / "keys.toml", "--routes-file", folder / "routes.toml")
    with Stack(broker, folder) as stack:
        stack.add_script_engine(script_model)
        stack.add_pipeline()
        gateway = stack.add_gateway("--workers", WORKERS, "--shared-limits", *files)
        stack.wait_ready()
        gateway.wait_until(lambda: gateway.log.count("is ready") == WORKERS)
        wait_for(lambda: all(gateway.is_ready() for _ in range(20)))
        yield stack


def workers(stack):
    return [
        one for one in stack.gateways[0].descendants() if "tailrace.local.gateway_workers" in one.cmdline()
    ]


def figure(stack, series):
    (line,) = [line for line in get(f"{stack.url}/metrics")[1].splitlines() if line.startswith(f"{series} ")]
    return float(line.split()[-1])


async def through(stack, worker, client, body):
    """On a new connection, which only this worker can take."""
    others = [one for one in workers(stack) if one != worker]
    for other in others:
        other.suspend()
    try:
        return await client.post(CHAT, json=body, headers={"Connection": "close"})
    finally:
        for other in others:
            other.resume()


async def test_limits_count_across_the_workers(served):
    each_in_turn = workers(served) * 3
    async with session(served.url, "narrow") as narrow, session(served.url, "rare") as rare:
        held = [await through(served, worker, narrow, endless()) for worker in each_in_turn]
        assert [response.status for response in held] == [200] * 4 + [429] * 5
        assert gauge(served.gateways[0], "tailrace_gateway_streams") == 4
        ids = {(await first_chunk(response))["id"] for response in held[:4]}
        answers = [await through(served, worker, rare, chat()) for worker in each_in_turn[:6]]
        assert [response.status for response in answers] == [200] * 5 + [429]
    metrics = get(f"{served.url}/metrics")[1]
    assert "narrow" not in metrics and "rare" not in metrics
    assert figure(served, 'tailrace_refusals_total{code="rate_limit_exceeded",status="429"}') == 6
    opened = [value["opened"] for value in served.values("requests") if value["type"] == "generate"]
    assert len({one["gateway"] for one in opened if one["id"] in ids}) == WORKERS


async def test_prometheus_sees_one_gateway_also_when_a_worker_dies(served):
    wait_for(lambda: not gauge(served.gateways[0], "tailrace_gateway_streams"))
    async with session(served.url, "free") as free, session(served.url, "narrow") as narrow:
        await call(free, "POST", CHAT, chat())
        before, victim = figure(served, ANSWERED), workers(served)[0]
        answers = await asyncio.gather(*(call(free, "POST", CHAT, chat()) for _ in range(30)))
        assert Counter(status for status, _ in answers) == {200: 30}
        lost = [await through(served, victim, narrow, endless()) for _ in range(4)]
        assert (figure(served, ANSWERED), figure(served, "tailrace_gateway_ready")) == (before + 34, 1)

        victim.kill()
        wait_for(lambda: served.gateways[0].log.count("is ready") == WORKERS + 1, "another worker")
        assert (figure(served, ANSWERED), figure(served, "tailrace_gateway_streams")) == (before + 34, 0)
        # What the dead one held is free again.
        assert (await call(narrow, "POST", CHAT, chat()))[0] == 200 and lost


def test_sighup_makes_every_worker_read_the_keys_again(served):
    gateway = served.gateways[0]
    gateway.signal(signal.SIGHUP)
    gateway.wait_until(lambda: gateway.log.count("Read 3 API keys") == WORKERS, "the keys to be read")
    assert gateway.wait_ready().returncode is None


def test_what_is_true_of_every_worker_is_not_added_up(served):
    gateway = served.gateways[0]
    (served.folder / "routes.toml").write_text("not TOML")
    gateway.wait_until(lambda: gateway.log.count("Keeping the old routes") == WORKERS)
    assert (figure(served, "tailrace_bad_routes_file"), figure(served, "tailrace_database_up")) == (1, 1)


async def test_a_signal_drains_them_all(served):
    gateway, processes = served.gateways[0], workers(served)
    async with session(served.url, "free") as free:
        response = await free.post(CHAT, json=chat(text="word " * 20, step_ms=50, stream=True))
        gateway.signal(signal.SIGTERM)
        assert (await response.read()).endswith(b"data: [DONE]\n\n")
    assert gateway.wait() == 0
    assert not psutil.wait_procs(processes, timeout=10)[1]


def test_a_bad_option_stops_the_gateway(tmp_path):
    ended = run("gateway", "--workers", 2, "--port", 0, "--api-keys-file", tmp_path / "absent.toml")
    assert ended.returncode == 2 and "absent.toml" in ended.stderr
