"""Topics with settings that Tailrace did not choose, and clusters that refuse its own."""

import json
import os
import subprocess
from functools import partial
from pathlib import Path

import openai
import pytest
from aiokafka import AIOKafkaProducer

from tailrace.local.broker.jars import ensure_jars
from tailrace_runtime.kafka.topics import Topic
from tests.harness import Broker, Stack, run, wait_for
from tests.harness.ports import free_port
from tests.harness.programs import program
from tests.harness.waiting import block_on
from tests.system.clusters.support import assert_none_restarted, start, store, stored_text
from tests.system.faults.audit import assert_unharmed
from tests.system.faults.clients import Clients
from tests.system.faults.scripts import filler, make_scripts
from tests.system.stack.support import ask, assert_serves


def prepared(broker, folder, config):
    """A stack whose topics exist, with `config(topic)`."""
    stack = Stack(broker, folder)
    for topic in Topic:
        stack.create_topic(topic, 1, config(topic))
    return stack


def test_everything_fits_a_small_message_limit(broker, script_model, tmp_path):
    def config(topic):
        return {"max.message.bytes": "524288" if topic is Topic.REQUESTS else "65536"}

    with prepared(broker, tmp_path, config) as stack, Clients(start(stack, script_model)) as clients:
        long_prompt = clients.start(filler(5, "mill " * 110_000), step_ms=0).wait()
        assert (long_prompt.end, long_prompt.answer.usage["prompt_tokens"] > 110_000) == ("done", True)
        text = "The wheel turns. " * 3000
        assert stored_text(stack.url, store(stack.url, text)) == text
        assert_none_restarted(stack)


def test_a_refused_record_fails_only_its_request(one_of_each, clients):
    running = clients.start(clients.rehearse([filler(150)])[0]).wait_started()
    one_of_each.configure_topic("requests", {"max.message.bytes": "3000"})
    with pytest.raises(openai.InternalServerError) as refusal:
        ask(one_of_each.url, "mill " * 5000)
    assert refusal.value.code == "kafka_refused"
    assert f"MESSAGE_SIZE_TOO_LARGE for {one_of_each.topic('requests')}" in one_of_each.gateways[0].log
    assert_serves(one_of_each.url)
    assert assert_unharmed(clients)[running]["attempts"] == 1


def test_topics_that_the_broker_compresses(broker, script_model, tmp_path):
    """Each codec is on one of the three topics that every request crosses."""
    codecs = dict(zip(Topic, ["lz4", "zstd", "snappy"] * len(Topic), strict=False))
    with (
        prepared(broker, tmp_path, lambda topic: {"compression.type": codecs[topic]}) as stack,
        Clients(start(stack, script_model)) as clients,
    ):
        clients.keep_busy(make_scripts(tokens=20))
        assert stack.pipelines[0].terminate() == 0
        stack.pipelines[0].restart()
        assert_unharmed(clients)
        assert stored_text(stack.url, store(stack.url, "Squeezed.")) == "Squeezed."


def test_a_record_that_no_engine_would_take_becomes_a_dead_letter(one_of_each):
    """Lane 0 has the engine, and lane 1 has none."""
    value = json.dumps({"model": "m", "messages": []}).encode()
    written = [
        one_of_each.produce("requests", value, key, lane)
        for lane in (0, 1)
        for key in (b"my-own-key", None, b"engine-7-0123456789ab")
    ]
    one_of_each.produce("requests", value, b"engine-0-0123456789ab", 0)
    wanted = {(one.partition, one.offset) for one in written}

    def letters():
        return {(one["lane"], one["offset"]) for one in one_of_each.values("dead-letters")}

    wait_for(lambda: letters() >= wanted, "the dead letters", interval=0.3)
    assert letters() == wanted
    assert "its key is not the id of an engine" in one_of_each.engines[0].log


def is_stamped_by_the_broker(stack, topic):
    """Whether a record that was sent with a time in 2001 gets the present one."""

    async def send():
        async with AIOKafkaProducer(bootstrap_servers=stack.kafka) as producer:
            return await producer.send_and_wait(stack.topic(topic), b"{}", partition=0, timestamp_ms=10**12)

    # The broker's answer is used, since a record that keeps its old time may expire before it can be read.
    return block_on(send()).timestamp > 10**12


def test_submissions_and_answers_expire_by_the_brokers_clock(new_stack):
    new_stack.create_topic("submissions.ann", 1, {"retention.ms": "123456789"})
    assert run("topics", "--create", "--lanes", 1, *new_stack.kafka_flags).returncode == 0
    for topic in ("submissions", "answers", "submissions.ann"):
        assert is_stamped_by_the_broker(new_stack, topic), topic
    assert not is_stamped_by_the_broker(new_stack, "dead-letters")

    # A dispatcher changes the topics that exist, and keeps their other settings.
    new_stack.configure_topic("submissions", {"retention.ms": "123456789"})
    new_stack.create_topic("submissions.bob", 1)
    new_stack.add_dispatcher("--lanes", 1, "--api-key", "bob=sk-bob").wait_ready()
    for topic in ("submissions", "submissions.bob"):
        wait_for(partial(is_stamped_by_the_broker, new_stack, topic), f"the change of {topic}", interval=0.5)
    assert "but it has retention.ms=123456789" in run("topics", *new_stack.kafka_flags).stdout


@pytest.fixture
def managed(tmp_path):
    """A broker whose policy refuses what the managed Kafkas are said to refuse."""
    class_path = os.pathsep.join(map(str, ensure_jars(os.environ.get("TAILRACE_MAVEN_MIRROR"))))
    source = Path(__file__).with_name("ManagedPolicy.java")
    subprocess.run(
        [program("javac"), "-proc:none", "-cp", class_path, "-d", tmp_path / "classes", source], check=True
    )
    properties = {"create.topic.policy.class.name": "ManagedPolicy"}
    with Broker(tmp_path / "broker", properties=properties, classes=tmp_path / "classes") as broker:
        yield broker.wait_ready()


def test_settings_that_a_cluster_refuses_are_left_out_and_named(managed):
    created = run("topics", "--create", "--json", "--kafka", managed.address)
    assert created.returncode == 0, created.stderr
    found = {topic["name"]: topic["found"]["config"] for topic in json.loads(created.stdout)["topics"]}
    assert found["tailrace.tokens"]["retention.ms"] == "86400000"
    assert found["tailrace.metrics"]["retention.ms"] == "604800000"
    assert found["tailrace.models"]["cleanup.policy"] == "compact"
    assert created.stderr.count("Kafka refused segment.ms") == len(Topic)
    assert "refused retention.ms=7776000000, so tailrace.metrics was created without it" in created.stderr
    assert "but it has retention.ms=604800000" in run("topics", "--kafka", managed.address).stdout

    hopeless = run(
        "topics", "--create", "--kafka", managed.address, "--prefix", "x", "--lanes", 99, "--kafka-wait", 5
    )
    assert hopeless.returncode == 2
    assert "too many partitions" in hopeless.stderr.splitlines()[-1]


def test_topics_made_while_a_broker_is_down_get_a_warning(broker):
    one_is_down = f"{broker.address},127.0.0.1:{free_port()}"
    result = run("topics", "--create", "--kafka", one_is_down, "--prefix", "weak", "--lanes", 1)
    assert "weak.tokens (exists; partitions: 1; replicas: 1, 1 in sync)" in result.stdout
    assert "max.message.bytes=1048588" in result.stdout
    assert "weak.tokens" in result.stderr and "fewer than 3 replicas" in result.stderr
    assert run("topics", "--kafka", broker.address, "--prefix", "weak").stderr == ""
