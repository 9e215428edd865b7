"""From the first release to this one under running streams, on that release's topics and ACLs."""

import json
import subprocess
import sys

import pytest
from uv import find_uv_bin

from tests.api.helpers import says
from tests.clusters.support import delete, store, stored_text
from tests.dispatch.batches import finished
from tests.faults.audit import assert_unharmed, gauge
from tests.faults.clients import Clients
from tests.faults.scripts import filler, make_scripts
from tests.faults.stacks import wait_even
from tests.harness import Stack, run, wait_for
from tests.harness.processes import environment
from tests.stack.support import ROOT, client

FIRST_RELEASE = "b667ad74fd8a011044390235a399b054690b10d1"
PREFIX = "upgraded"


@pytest.fixture(scope="module")
def first_release(tmp_path_factory):
    """Variables under which `tailrace` is that release. Its dependencies are among today's."""
    if subprocess.run(["git", "cat-file", "-e", FIRST_RELEASE], cwd=ROOT).returncode:
        pytest.skip("needs a clone with the history")
    folder = tmp_path_factory.mktemp("first-release")
    install = [find_uv_bin(), "pip", "install", "--python", sys.executable, "--no-deps", "--target", folder]
    source = f"tailrace @ git+{ROOT.as_uri()}@{FIRST_RELEASE}"
    subprocess.run([*install, source], env=environment({"UV_SYSTEM_CERTS": 1}), cwd=folder, check=True)
    return {"PYTHONPATH": folder}


def grant_printed_acls(secured, env):
    assert run("topics", "--create", "--prefix", PREFIX, "--lanes", 2, env=env).returncode == 0
    rules = json.loads(run("topics", "--json", "--prefix", PREFIX, env=env).stdout)["acls"]
    for user in rules.keys() & {"gateway", "pipeline", "engine", "dispatcher"}:
        secured.grant(user, rules[user])


def test_processes_are_replaced_one_by_one(secured, first_release, script_model, tmp_path):
    grant_printed_acls(secured, secured.login("admin") | first_release)
    # The test reads the topics as a superuser, and the services get the way in that has ACLs.
    with Stack(secured, tmp_path, "--kafka", secured.sasl, prefix=PREFIX) as stack, Clients(stack) as clients:

        def add(role, release):
            env = secured.login(role) | release
            if role == "engine":
                return stack.add_script_engine(script_model, "--drain-timeout", 1, env=env)
            return getattr(stack, f"add_{role}")("--drain-timeout", 3, env=env)

        def streams_go_on():
            stack.wait_ready()
            clients.wait_flowing()
            assert not any(call.end for call in long_calls)

        old = {role: [add(role, first_release), add(role, first_release)] for role in ("pipeline", "engine")}
        old_gateway = add("gateway", first_release)
        stack.wait_ready()
        wait_even(stack)
        wait_for(lambda: gauge(old_gateway, "tailrace_live_members") == 5, "all to be heard")
        kept, deleted, deleted_later = (store(old_gateway.url, f"Number {n}.") for n in range(3))
        delete(old_gateway.url, deleted)
        # One in each lane. They run from before the first step until after the last.
        long_calls = []
        while not all(gauge(worker, "tailrace_pipeline_streams") for worker in old["pipeline"]):
            script = filler(100_000, f"Go on, number {len(long_calls)}.")
            long_calls.append(clients.start(script, resumable=True, step_ms=100).wait_started())
        clients.calls.clear()
        clients.keep_busy(make_scripts(tokens=30))

        # A lane goes from an old worker to a new one, and back to an old one.
        assert old["pipeline"][0].terminate() == 0
        new_worker = add("pipeline", {}).wait_ready()
        wait_even(stack)
        streams_go_on()
        assert gauge(new_worker, "tailrace_pipeline_streams")
        assert new_worker.terminate() == 0
        wait_even(stack)
        streams_go_on()
        old["pipeline"][0].restart().wait_ready()

        for role in ("pipeline", "engine"):
            for service in old[role]:
                add(role, {}).wait_ready()
                assert service.terminate() == 0
                streams_go_on()
        gateway = add("gateway", {}).wait_ready()
        newer = store(gateway.url, "Newer.")
        assert stored_text(old_gateway.url, newer) == "Newer."
        assert old_gateway.terminate() == 0
        streams_go_on()
        assert f"{PREFIX}.deletions cannot be used" in gateway.log
        # Without the queue's topics, a dispatcher harms nothing, and background responses run at once.
        dispatcher = stack.add_dispatcher(env=secured.login("gateway"))
        dispatcher.wait_until(lambda: "The queue is disabled" in dispatcher.log)
        with client(gateway.url) as sdk:
            made = sdk.responses.create(model="m", input="Hi", background=True, **says("At once."))
            assert finished(sdk, made).output_text == "At once."
        assert dispatcher.terminate() == 0
        delete(gateway.url, deleted_later)
        expected = ["Number 0.", 404, 404, "Newer."]
        assert [stored_text(gateway.url, one) for one in (kept, deleted, deleted_later, newer)] == expected
        assert_unharmed(clients)
        check_long_streams(clients, long_calls, gateway)

        unprivileged = run("topics", "--create", "--prefix", PREFIX, env=secured.login("pipeline"))
        assert (unprivileged.returncode, f"without {PREFIX}.deletions" in unprivileged.stderr) == (0, True)

        # With the new topic and its ACLs, what was deleted before stays deleted.
        grant_printed_acls(secured, secured.login("admin"))
        assert gateway.terminate() == 0
        gateway.restart().wait_until(lambda: "now lists every deleted response" in gateway.log)
        assert {record.key.decode() for record in stack.records("deletions")} == {
            deleted,
            deleted_later,
            "coverage",
        }
        assert [stored_text(gateway.url, one) for one in (kept, deleted, deleted_later, newer)] == expected
        assert not stack.records("dead-letters")


def check_long_streams(clients, calls, gateway):
    """Each has moved through every worker and to a new engine, and has exactly an undisturbed run's text."""
    for call in calls:
        with client(gateway.url) as sdk:
            sdk.delete(f"/streams/{call.id}", cast_to=object)
        assert call.wait().end == "cancelled" and call.reconnects
        record = clients.stack.metrics_record(call.id)
        assert record["attempts"] > 1
        undisturbed = clients.start(filler(record["completion_tokens"]), step_ms=0).wait()
        assert call.answer.text == undisturbed.answer.text
