"""Kafka loses records, and the lanes grow again."""

import json
import shutil

import pytest
from confluent_kafka import Producer

from tests.harness import Broker, Stack, wait_for
from tests.harness.brokers import damage
from tests.harness.topics import expire_records
from tests.harness.waiting import block_on
from tests.system.clusters.support import assert_none_restarted, start, store, stored_text, wait_blamed
from tests.system.faults.audit import assert_unharmed, distinct_records, gauge
from tests.system.faults.clients import Clients
from tests.system.faults.scripts import filler, make_scripts
from tests.system.faults.stacks import commit, frozen, rewrite_snapshots
from tests.system.stack.support import assert_serves

ENDLESS = filler(100_000)


def assert_ended_as_lost(stack, call):
    assert call.wait().end == "events_lost"
    (record,) = distinct_records(stack, [call])[call.id]
    assert (record["status"], record["error_code"]) == ("failed", "events_lost")
    wait_for(lambda: not gauge(stack.engines[0], "tailrace_engine_choices"), "the engine to stop")


def test_tokens_is_deleted_and_created_again(one_of_each, clients):
    stack, worker = one_of_each, one_of_each.pipelines[0]
    calls = [clients.start(ENDLESS, resumable=flag).wait_started(20) for flag in (False, True)]
    wait_for(stack.commits, "a checkpoint")
    stack.delete_topic("tokens")
    for service in stack.services:
        wait_blamed(service, stack.topic("tokens"))
    stack.create_topic("tokens", 2)
    for call in calls:
        assert_ended_as_lost(stack, call)
    assert_serves(stack.wait_ready().url)
    assert_none_restarted(stack)
    worker.restart().wait_ready()
    assert_serves(stack.url)


def test_a_worker_that_slept_through_it_finds_another_record_at_its_offset(one_of_each, clients):
    stack = one_of_each
    call = clients.start(ENDLESS).wait_started(10)
    with frozen(stack.pipelines[0]):
        had = len(stack.records("tokens"))
        stack.delete_topic("tokens")
        stack.create_topic("tokens", 2)
        for _ in range(had):
            stack.produce("tokens", b'{"v":1,"entries":[]}', partition=0)
    assert call.wait().end == "events_lost"
    assert_serves(stack.url)
    assert_none_restarted(stack)


def test_the_gateway_ends_streams_whose_worker_died_with_the_log(one_of_each, clients):
    stack = one_of_each
    call = clients.start(ENDLESS).wait_started(200)
    stack.pipelines[0].kill()
    stack.delete_topic("tokens")
    stack.create_topic("tokens", 2)
    stack.pipelines[0].restart().wait_ready()
    assert_serves(stack.url)
    assert_ended_as_lost(stack, call)


@pytest.mark.parametrize("written_by", ["this release", "the first release"])
def test_a_checkpoint_of_a_log_that_is_gone_is_not_trusted(one_of_each, clients, written_by):
    """As when a topic is restored without its group's offsets."""
    stack = one_of_each
    call = clients.start(ENDLESS).wait_started(30)
    assert stack.pipelines[0].terminate() == 0
    stack.engines[0].kill()
    if written_by == "the first release":
        rewrite_snapshots(stack, lambda snapshot: snapshot | {"last_record": None})
    commits = stack.commits()
    stack.delete_topic("tokens")
    stack.create_topic("tokens", 2)
    if written_by == "this release":
        for _ in range(max(one.offset for one in commits.values()) + 1):
            stack.produce("tokens", b'{"v":1,"entries":[]}', partition=0)
    commit(stack, commits)
    stack.pipelines[0].restart(), stack.engines[0].restart()
    assert_ended_as_lost(stack, call)
    assert "Its 1 streams fail" in stack.pipelines[0].log
    assert_serves(stack.wait_ready().url)


def test_retention_overtakes_a_stream_while_no_worker_runs(one_of_each, clients):
    stack = one_of_each
    call = clients.start(ENDLESS).wait_started(10)
    assert stack.pipelines[0].terminate() == 0
    (checkpoint,) = stack.commits().values()
    wait_for(lambda: block_on(expire_records(stack.kafka, stack.topic("tokens"), 0)) > checkpoint.offset)
    stack.pipelines[0].restart()
    assert_ended_as_lost(stack, call)
    assert_serves(stack.url)


def test_a_lane_that_retention_had_emptied_is_created_again(one_of_each, clients):
    stack, worker = one_of_each, one_of_each.pipelines[0]
    clients.start(filler(100), step_ms=5).wait()
    assert worker.terminate() == 0
    end = block_on(expire_records(stack.kafka, stack.topic("tokens"), 0))
    commit(stack, dict.fromkeys(stack.commits(), end))
    worker.restart().wait_until(lambda: f"Lane 0 resumes at offset {end}" in worker.log)
    with frozen(worker):
        stack.delete_topic("tokens")
        stack.create_topic("tokens", 2)
    assert_serves(stack.url)


def test_the_broker_is_restored_from_an_earlier_copy(script_model, tmp_path):
    log, copy = tmp_path / "broker" / "kafka-log", tmp_path / "copy"
    with (
        Broker(tmp_path / "broker") as broker,
        Stack(broker.wait_ready(), tmp_path, "--lanes", 2) as stack,
        Clients(start(stack, script_model)) as clients,
    ):
        in_the_copy = store(stack.url, "In the copy.")
        older = clients.start(ENDLESS).wait_started(10)
        with frozen(broker):
            shutil.copytree(log, copy)
        after_the_copy = store(stack.url, "After the copy.")
        assert stored_text(stack.url, after_the_copy) == "After the copy."
        younger = clients.start(ENDLESS, resumable=True).wait_started(200)
        broker.kill()
        shutil.rmtree(log)
        copy.rename(log)
        broker.restart().wait_ready()

        for call in (older, younger):
            assert call.wait().end == "events_lost"
        newer = store(stack.wait_ready().url, "Newer.")
        texts = [stored_text(stack.url, one) for one in (in_the_copy, after_the_copy, newer)]
        assert texts == ["In the copy.", "After the copy.", "Newer."]
        for call in (older, younger):
            assert_ended_as_lost(stack, call)
        assert_none_restarted(stack)
        stack.pipelines[0].restart().wait_ready()
        assert_serves(stack.url)


def test_a_damaged_batch_and_a_transactions_markers_block_no_lane(one_of_each, broker, clients):
    stack = one_of_each
    clients.keep_busy(make_scripts(tokens=30), resumable=[False])
    producer = Producer({"bootstrap.servers": stack.kafka, "transactional.id": stack.prefix})
    producer.init_transactions(60)
    producer.begin_transaction()
    producer.produce(stack.topic("tokens"), b'{"v":1,"entries":[]}', partition=0)
    producer.commit_transaction(60)
    clients.wait_flowing()

    assert stack.pipelines[0].terminate() == 0
    where = stack.produce("tokens", json.dumps({"v": 1, "entries": [], "x": "marker"}).encode(), partition=0)
    damage(broker, stack.topic("tokens"), 0, b'"x": "marker"')
    stack.pipelines[0].restart()
    assert_unharmed(clients)
    assert {(one["topic"], one["offset"]) for one in stack.values("dead-letters")} == {
        ("tokens", where.offset)
    }
    assert_none_restarted(stack)
