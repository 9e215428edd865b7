"""A topic that is missing holds up only what needs it, and `/ready` names whatever stops streams."""

import asyncio
import json
import time

from tailrace_runtime.kafka import admin, creation
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.service.settings import KafkaSettings
from tests.harness import Stack, run, wait_for
from tests.system.clusters.support import assert_none_restarted, start, store, stored_text, wait_blamed
from tests.system.faults.audit import assert_unharmed, gauge
from tests.system.faults.clients import Clients
from tests.system.faults.scripts import filler, make_scripts
from tests.system.stack.support import assert_serves


def create_missing(stack):
    assert run("topics", "--create", "--lanes", 2, *stack.kafka_flags).returncode == 0


def test_streams_go_on_without_metrics_up_to_a_bound_and_no_record_is_lost(broker, script_model, tmp_path):
    with Stack(broker, tmp_path, "--lanes", 2) as stack, Clients(stack) as clients:
        gateway, worker = stack.add_gateway(), stack.add_pipeline("--max-unsent-bytes", 100_000)
        stack.add_script_engine(script_model)
        stack.wait_ready()
        (script,) = clients.rehearse([filler(5)])
        clients.calls.clear()
        wait_for(stack.commits, "a checkpoint")
        stack.delete_topic("metrics")
        commits = stack.commits()

        def run_some(count):
            return [clients.start(script, step_ms=0) for _ in range(count)]

        assert {call.wait().end for call in run_some(40)} == {"done"}
        wait_for(lambda: f"{stack.topic('metrics')} is missing" in worker.log, "the worker to say so")
        time.sleep(6)  # A checkpoint would be due.
        assert {call.wait().end for call in run_some(40)} == {"done"}
        assert gateway.is_ready() and worker.is_ready()
        assert stack.commits() == commits

        run_some(100)
        wait_blamed(worker, stack.topic("metrics"))
        wait_blamed(gateway, stack.topic("metrics"))
        held = run_some(20)
        time.sleep(1)
        assert not any(call.end for call in held)
        assert gauge(worker, "tailrace_write_backlog_bytes") < 300_000

        # With fewer partitions, as a broker that creates topics by itself would make it.
        stack.create_topic("metrics", 1)
        assert len(assert_unharmed(clients)) == 200
        stack.wait_ready()
        assert_none_restarted(stack)


def test_metrics_that_a_killed_worker_could_not_write_are_written_by_its_successor(one_of_each, clients):
    clients.rehearse(scripts := make_scripts(tokens=20))
    clients.calls.clear()
    one_of_each.delete_topic("metrics")
    clients.keep_busy(scripts)
    time.sleep(6)  # A checkpoint would be due.
    clients.finish()
    one_of_each.pipelines[0].restart()
    assert_unharmed(clients)


def test_streams_need_no_snapshots_dead_letters_or_cluster_topic(one_of_each, clients):
    kept = store(one_of_each.url, "Kept.")
    clients.keep_busy(make_scripts(tokens=20))
    for topic in ("snapshots", "dead-letters", "cluster"):
        one_of_each.delete_topic(topic)
    one_of_each.produce("tokens", b"garbage", partition=0)
    worker = one_of_each.pipelines[0]
    wait_for(lambda: f"{one_of_each.topic('snapshots')} is missing" in worker.log, "the worker to say so")
    clients.wait_flowing()
    assert all(service.is_ready() for service in one_of_each.services)
    assert stored_text(one_of_each.url, kept) == "Kept."
    before = gauge(worker, "tailrace_pipeline_snapshots_total")
    create_missing(one_of_each)
    wait_for(lambda: gauge(worker, "tailrace_pipeline_snapshots_total") > before, "a checkpoint")
    wait_for(lambda: one_of_each.records("dead-letters"), "the dead letter")
    wait_for(
        lambda: {b"database", b"retention"} <= {one.key for one in one_of_each.records("cluster")},
        "the settings",
    )
    assert_unharmed(clients)


def test_each_topic_that_streams_need_is_named_and_comes_back(one_of_each):
    for topic in ("requests", "clean", "heartbeats"):
        assert_serves(one_of_each.url)
        one_of_each.delete_topic(topic)
        wait_blamed(one_of_each.gateways[0], one_of_each.topic(topic))
        create_missing(one_of_each)
        one_of_each.wait_ready()
    assert_serves(one_of_each.url)
    assert_none_restarted(one_of_each)


def test_an_engine_publishes_its_card_again(one_of_each):
    one_of_each.delete_topic("models")
    assert_serves(one_of_each.url)
    opened = {"type": "opened", "t": 0, "id": "x", "model_hash": "new to the worker"}
    one_of_each.produce("tokens", json.dumps({"v": 1, "entries": [opened]}).encode(), partition=0)
    wait_blamed(one_of_each.gateways[0], one_of_each.topic("models"))
    create_missing(one_of_each)
    one_of_each.gateways[0].restart().wait_ready()
    assert_serves(one_of_each.url)
    assert any(f"publishing {it} again" in one_of_each.engines[0].log for it in ("it", "to it"))


def test_a_topic_that_refuses_every_write_is_named(broker, script_model, tmp_path):
    with Stack(broker, tmp_path, "--lanes", 1) as stack, Clients(start(stack, script_model)) as clients:
        clients.keep_busy(make_scripts(tokens=20), resumable=[False])
        # It wants keys, and frames have none.
        stack.configure_topic("clean", {"cleanup.policy": "compact"})
        wait_blamed(stack.gateways[0], stack.topic("clean"))
        stack.configure_topic("clean", {"cleanup.policy": "delete"})
        stack.wait_ready()
        assert_unharmed(clients)


async def test_the_wait_for_kafka_goes_on_while_a_slow_cluster_creates_topics(new_stack, monkeypatch):
    async def create_slowly(cluster, topic):
        await asyncio.sleep(1)
        return await creation.create_topic(cluster, topic)

    monkeypatch.setattr(admin, "create_topic", create_slowly)
    settings = KafkaSettings(
        kafka=new_stack.kafka, prefix=new_stack.prefix, lanes=1, kafka_wait=len(Topic) - 2
    )
    async with Cluster(settings) as cluster:
        await admin.wait_for_topics(cluster)
        assert set(cluster.found) == set(Topic)
