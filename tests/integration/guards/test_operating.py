"""Changing the rules, and processes that lack them."""

import os
import subprocess
import sys

from tests.harness import get, run, wait_for
from tests.harness.calls import CHAT, chat
from tests.integration.api.helpers import openai_client
from tests.integration.dispatch.batches import ended, line, submit, texts
from tests.integration.guards.conftest import EXAMPLE
from tests.integration.guards.support import streamed


def test_the_example_works_when_installed(guarded, with_example):
    _, stream_id, shown, _ = streamed(guarded.url, "styled", "chat", "The color of Colorado is no color")
    assert shown == "The colour of Colorado is no colour"
    assert guarded.metrics_record(stream_id)["guard_hits"] == {"house-style": 2}
    own_test = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", EXAMPLE]
    env = os.environ | with_example | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    subprocess.run(own_test, check=True, env=env)


def test_no_stream_starts_while_a_worker_lacks_its_stage(guarded, as_team):
    def status(team):
        return as_team(team).post(CHAT, json=chat()).status_code

    lacking = guarded.add_pipeline(env={"PYTHONPATH": os.environ.get("PYTHONPATH")}).wait_ready()
    wait_for(lambda: status("styled") == 503)
    assert status("output") == 200
    lacking.terminate()
    wait_for(lambda: status("styled") == 200)


def test_a_bad_file_leaves_the_old_rules_in_force_and_a_good_one_replaces_them(guarded):
    def shown():
        return streamed(guarded.url, "free", "chat", "A heron.")[2]

    gateway, original = guarded.gateways[0], guarded.rules_file.read_text()
    try:
        guarded.rules_file.write_text(original + "[bird]\npattern = 'heron'")
        wait_for(lambda: shown() == "A [bird].")
        guarded.rules_file.write_text(original + "[fish]\npattern = '(pike'")
        wait_for(lambda: "tailrace_bad_guards_file 1.0" in get(f"{gateway.url}/metrics")[1])
        assert "The rule 'fish' has a bad pattern: missing )" in gateway.log
        assert shown() == "A [bird]."
    finally:
        guarded.rules_file.write_text(original)
    wait_for(lambda: shown() == "A heron.")


def test_no_service_starts_with_a_bad_file(guarded, tmp_path):
    (file := tmp_path / "guards.toml").write_text("[mine]\nstage = 'absent'")
    for command in (
        ["gateway", *guarded.kafka_flags],
        ["dispatcher", *guarded.kafka_flags],
        ["up"],
        ["parse"],
    ):
        result = run(*command, "--guards-file", file)
        assert (
            result.returncode == 2 and "The rule 'mine': The stage 'absent' is not installed" in result.stderr
        )


def test_a_dispatcher_without_the_file_lets_no_work_past_the_guards(guarded):
    guarded.dispatchers[0].terminate()
    forgetful = guarded.add_dispatcher(*guarded.flags)
    with openai_client(guarded.url, "output") as sdk:
        batch = submit(sdk, [line("a", text="4111 " + "1111 " * 3)])
        forgetful.wait_until(lambda: "this has no --guards-file" in forgetful.log)
        forgetful.terminate()
        guarded.dispatchers[0].restart()
        assert texts(sdk, ended(sdk, batch)) == {"a": "[card] "}
