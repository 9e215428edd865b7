"""What the first release stored opens after its processes are stopped and replaced."""

import json
import subprocess
import sys

import pytest
from uv import find_uv_bin

from tests.harness import Stack, run, wait_for
from tests.harness.processes import environment
from tests.system.clusters.support import delete, store, stored_text
from tests.system.stack.support import ROOT, assert_serves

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


def test_responses_stay_stored_or_deleted(secured, first_release, script_model, tmp_path):
    grant_printed_acls(secured, secured.login("admin") | first_release)
    # The test reads the topics as a superuser, and the services get the way in that has ACLs.
    with Stack(secured, tmp_path, "--kafka", secured.sasl, prefix=PREFIX) as stack:

        def start(release):
            stack.add_script_engine(script_model, env=secured.login("engine") | release)
            stack.add_pipeline(env=secured.login("pipeline") | release)
            stack.add_gateway(env=secured.login("gateway") | release)
            return stack.wait_ready().url

        url = start(first_release)
        kept, deleted = store(url, "Kept."), store(url, "Deleted.")
        delete(url, deleted)
        wait_for(stack.commits, "a checkpoint")
        assert [service.terminate() for service in stack.services] == [0, 0, 0]

        flags = ["--prefix", PREFIX, "--port", 0, "--kafka-wait", 5]
        too_early = run("gateway", *flags, env=secured.login("gateway"))
        sentence = too_early.stderr.splitlines()[-1]
        assert too_early.returncode == 2
        assert f"{PREFIX}.deletions" in sentence and "`tailrace topics --create`" in sentence

        grant_printed_acls(secured, secured.login("admin"))
        url = start({})
        assert [stored_text(url, one) for one in (deleted, kept)] == [404, "Kept."]
        recorded = run("record", deleted, *stack.kafka_flags)
        assert recorded.returncode == 2 and "has been deleted" in recorded.stderr
        assert_serves(url)
        assert not stack.records("dead-letters")
