"""A process whose clock is wrong says so and takes no work, and the others serve everything."""

import pytest

from tailrace_runtime.membership.clock_check import ClockCheck
from tests.harness import Stack, get, wait_for
from tests.harness.plugins import clock_set_by
from tests.integration.api.helpers import body_for, http_client, openai_client
from tests.integration.dispatch.batches import ended, line, results, submit
from tests.system.faults.audit import assert_unharmed, gauge
from tests.system.faults.clients import Clients
from tests.system.faults.scripts import make_scripts
from tests.system.faults.stacks import QUICK

MINUTE, HOUR = 60_000, 3_600_000


@pytest.mark.parametrize(
    ("offsets", "agrees"),
    [
        ([], True),
        ([5000, -5000], True),
        ([0, HOUR], True),
        ([0, HOUR, -HOUR, 5 * MINUTE], True),
        ([HOUR], False),
        ([-2 * MINUTE, -2 * MINUTE, 0], False),
    ],
)
def test_a_new_process_needs_the_most_votes(offsets, agrees):
    check = ClockCheck()
    assert [check.vote(offsets) for _ in range(3)] == [agrees] * 3
    assert (check.problem is None) == agrees


def test_a_new_process_does_not_blame_its_clock_for_heartbeats_that_were_held_up():
    check = ClockCheck()
    assert not check.vote([-MINUTE, -MINUTE])
    assert check.problem is None


def test_a_working_process_outlasts_a_tie_and_heartbeats_that_were_held_up():
    check = ClockCheck()
    for offsets in ([0], *[[HOUR]] * 9, [-MINUTE, -MINUTE], [0, 0], [-MINUTE, -MINUTE], [-MINUTE, -MINUTE]):
        check.vote(offsets)
    assert check.problem is None
    check.vote([-MINUTE, -MINUTE])
    assert check.problem == "its clock is 60 s ahead of the cluster's, so it takes no work"


def add_every_role(stack, script_model, environments):
    gateway, dispatcher, pipeline, engine = environments
    stack.add_gateway(*stack.files_flags, env=gateway)
    stack.add_dispatcher(*stack.files_flags, env=dispatcher)
    stack.add_pipeline(env=pipeline)
    stack.add_script_engine(script_model, env=engine)


@pytest.fixture(scope="module")
def stacks(broker, script_model, tmp_path_factory):
    """One of each role with a right clock, one of each with a clock that a file sets, and those files."""
    folder = tmp_path_factory.mktemp("clocks")
    files = [folder / f"clock-{number}" for number in range(4)]
    set_clocks(files, "+30m", "+50m", "+3h", "+2m")
    with (
        Stack(broker, folder, *QUICK) as right,
        Stack(broker, folder / "w", *QUICK, prefix=right.prefix) as wrong,
    ):
        wrong.files_flags = right.files_flags
        add_every_role(wrong, script_model, [clock_set_by(file) for file in files])
        add_every_role(right, script_model, [None] * 4)
        yield right.wait_ready(), wrong, files


def set_clocks(files, *offsets):
    for file, offset in zip(files, offsets, strict=True):
        file.with_suffix(".new").write_text(offset)
        file.with_suffix(".new").replace(file)


def assert_the_others_serve(right, wrong, direction):
    def says_so(service):
        status, text = get(f"{service.url}/ready")
        return status == 503 and f"s {direction} the cluster's" in text

    wait_for(lambda: all(map(says_so, wrong.services)), "each to say that its clock is wrong")
    tokens_before = gauge(wrong.engines[0], "tailrace_engine_tokens_total")
    with http_client(wrong.url) as http:
        refusal = http.post("/v1/completions", json=body_for("/v1/completions"))
    assert refusal.status_code == 503 and "clock" in refusal.text
    with Clients(right) as clients, openai_client(right.url) as client:
        batches = [submit(client, [line(f"line-{number}") for number in range(5)]) for _ in range(6)]
        for script in clients.rehearse(make_scripts(12, tokens=10)):
            clients.start(script, step_ms=0)
        assert_unharmed(clients)
        assert [len(results(client, ended(client, batch).output_file_id)) for batch in batches] == [5] * 6
    assert gauge(wrong.engines[0], "tailrace_engine_tokens_total") == tokens_before


def test_processes_that_start_with_wrong_clocks(stacks):
    right, wrong, files = stacks
    assert_the_others_serve(right, wrong, "ahead of")
    set_clocks(files, "-2m", "-26h", "-10m", "-1h")
    assert_the_others_serve(right, wrong, "behind")


def test_clocks_that_jump_while_streams_run(stacks):
    right, wrong, files = stacks
    set_clocks(files, *["+0"] * 4)
    wrong.wait_ready()
    with Clients(right) as clients:
        clients.keep_busy(make_scripts())
        set_clocks(files, "+40d", "+26h", "+3h", "+2m")
        wait_for(lambda: not any(service.is_ready() for service in wrong.services), "the jumps to be seen")
        assert_unharmed(clients)
    assert_the_others_serve(right, wrong, "ahead of")
