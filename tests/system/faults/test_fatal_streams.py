"""A stream that kills every worker, or every engine, fails alone."""

import pytest

from tests.harness import Stack
from tests.harness.plugins import running_first
from tests.integration.api.helpers import openai_client
from tests.integration.dispatch.batches import ended, line, results, submit
from tests.system.faults.audit import distinct_records, problems
from tests.system.faults.clients import Clients
from tests.system.faults.scripts import filler, make_scripts
from tests.system.faults.stacks import QUICK, restarting

# A worker dies at the tenth token of a stream with the stop string FATAL.
FRAGILE_WORKER = """
import os
from tailrace_pipeline.core.stream import Stream

take = Stream.take

def take_or_die(stream, row, t):
    if "FATAL" in stream.opened.parsing.stop and row[3] >= 9:
        os._exit(9)
    take(stream, row, t)

Stream.take = take_or_die
"""
# An engine dies when a choice reaches the position that its `seed` names.
FRAGILE_ENGINE = """
import os
from tailrace_agents.backends.script import ScriptBackend

step = ScriptBackend._step

def step_or_die(backend, scripts):
    if any(one.position == one.job.sampling.seed for one in scripts):
        os._exit(9)
    step(backend, scripts)

ScriptBackend._step = step_or_die
"""


@pytest.fixture(scope="module")
def fragile(broker, script_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fragile")
    with Stack(broker, folder, *QUICK, "--engine-wait", 60) as stack:
        stack.add_gateway(*stack.files_flags), stack.add_dispatcher(*stack.files_flags)
        stack.add_pipeline(env=running_first(folder / "worker", FRAGILE_WORKER))
        stack.add_script_engine(
            script_model, "--max-num-seqs", 16, env=running_first(folder / "engine", FRAGILE_ENGINE)
        )
        yield stack


def among_bystanders(stack, fatal_script):
    """Runs the script beside other streams, checks that those are whole, and returns its call and record."""
    with Clients(stack.wait_ready()) as clients:
        scripts = clients.rehearse(make_scripts(tokens=150))
        bystanders = [clients.start(script).wait_started(1) for script in scripts]
        fatal = clients.start(fatal_script)
        records = distinct_records(stack, clients.finish())
    assert not problems(bystanders, records)
    (record,) = records[fatal.id]
    return fatal, record


def test_a_stream_that_kills_every_worker_fails_alone(fragile):
    script = filler(100)
    script.body["stop"] = "FATAL"
    with restarting(*fragile.pipelines) as deaths:
        fatal, record = among_bystanders(fragile, script)
    assert (fatal.end, record["error_code"]) == ("too_many_attempts", "too_many_attempts")
    assert len(deaths) <= 4


def test_a_stream_that_kills_every_engine_fails_alone(fragile):
    script = filler(100)
    script.body["seed"] = 20
    with restarting(*fragile.engines) as deaths:
        fatal, record = among_bystanders(fragile, script)
    assert (fatal.end, record["attempts"], len(deaths)) == ("too_many_attempts", 3, 3)


def test_lines_that_kill_every_engine_fail_alone(fragile):
    fatal = {"line-5", "line-50"}
    names = [f"line-{number}" for number in range(60)]
    lines = [line(name, step_ms=10, **({"seed": 0} if name in fatal else {})) for name in names]
    with restarting(*fragile.engines), openai_client(fragile.wait_ready().url) as client:
        batch = ended(client, submit(client, lines))
        answers, errors = results(client, batch.output_file_id), results(client, batch.error_file_id)
    said = {
        name: one["response"]["body"]["choices"][0]["message"]["content"] for name, one in answers.items()
    }
    assert said == {name: name for name in names if name not in fatal}
    codes = {name: one["response"]["body"]["error"]["code"] for name, one in errors.items()}
    assert codes == dict.fromkeys(fatal, "too_many_attempts")
