"""Pipeline workers die, freeze, come and go."""

from tests.harness import wait_for
from tests.system.faults.audit import assert_unharmed, distinct_records, gauge, problems
from tests.system.faults.scripts import filler, make_scripts
from tests.system.faults.stacks import busiest, frozen, rewrite_snapshots, wait_even

SCRIPTS = make_scripts()


def stop_workers(stack):
    """Cleanly, so that each lane has a snapshot of this moment."""
    for worker in stack.pipelines:
        worker.terminate(wait=False)
    assert [worker.wait() for worker in stack.pipelines] == [0, 0]


def assert_no_engine_was_replaced(records):
    assert {record["attempts"] for record in records.values()} == {1}


def test_every_worker_is_killed_and_restarted(pairs, clients):
    clients.keep_busy(SCRIPTS)
    for worker in pairs.pipelines:
        worker.kill()
    for worker in pairs.pipelines:
        worker.restart()
    assert_no_engine_was_replaced(assert_unharmed(clients))


def test_a_frozen_worker_is_replaced_and_wakes_without_harm(pairs, clients):
    clients.keep_busy(SCRIPTS)
    with frozen(busiest(pairs, "pipelines")):
        wait_even(pairs)
        clients.wait_flowing()
    wait_even(pairs)
    clients.wait_flowing()
    assert_no_engine_was_replaced(assert_unharmed(clients))


def test_lanes_are_handed_over_when_scaling_down_and_up(pairs, clients):
    clients.keep_busy(SCRIPTS)
    worker = busiest(pairs, "pipelines")
    assert worker.terminate() == 0
    wait_even(pairs)
    clients.wait_flowing()
    worker.restart()
    wait_even(pairs)
    records = assert_unharmed(clients)
    assert_no_engine_was_replaced(records)
    # A clean hand-over says nothing twice.
    keys = [record.key.decode() for record in pairs.records("metrics")]
    assert {keys.count(call.id) for call in records} == {1}


def test_recovery_reads_what_came_after_the_snapshot_and_not_the_history(pairs, clients):
    clients.start(filler(500), step_ms=1).wait()
    clients.calls.clear()
    clients.keep_busy(SCRIPTS, resumable=[False])
    history = len(pairs.records("tokens"))
    stop_workers(pairs)
    for worker in pairs.pipelines:
        worker.restart()
    assert_unharmed(clients)
    read = sum(gauge(worker, "tailrace_pipeline_records_total") for worker in pairs.pipelines)
    assert 0 < read <= len(pairs.records("tokens")) - history


def test_a_stream_whose_checksum_differs_fails_alone(pairs, clients):
    script = clients.rehearse([filler(200)])[0]
    clients.keep_busy(SCRIPTS, resumable=[False])
    changed = clients.start(script, step_ms=100).wait_started(3)
    stop_workers(pairs)

    def change(snapshot):
        for stream in snapshot["streams"]:
            stream["choices"][0]["checksum"] ^= stream["opened"]["id"] == changed.id
        return snapshot

    rewrite_snapshots(pairs, change)
    pairs.pipelines[0].restart()
    calls = clients.finish()
    records = distinct_records(pairs, calls)
    assert changed.end == "parser_changed"
    assert changed.answer.is_start_of(script.expected)
    assert [record["error_code"] for record in records[changed.id]] == ["parser_changed"]
    assert not problems([call for call in calls if call is not changed], records)
    wait_for(lambda: not sum(gauge(engine, "tailrace_engine_choices") for engine in pairs.engines))


def test_a_snapshot_of_an_unknown_version_is_set_aside_and_the_lane_replayed(pairs, clients):
    earlier = clients.start(clients.rehearse(SCRIPTS)[0], step_ms=0).wait()
    clients.keep_busy(SCRIPTS, resumable=[False])
    stop_workers(pairs)
    rewrite_snapshots(pairs, lambda snapshot: snapshot | {"v": 2})
    pairs.pipelines[0].restart()
    # It ended before the snapshot, so its record is written again. The audit holds the two to be identical.
    wait_for(lambda: [one.key.decode() for one in pairs.records("metrics")].count(earlier.id) > 1, "a repeat")
    assert_unharmed(clients)
    assert "snapshots" in {letter["topic"] for letter in pairs.values("dead-letters")}
