"""Kafka itself fails."""

import contextlib
import signal
import time

import pytest

from tests.harness import Broker, Stack, cluster, wait_for
from tests.harness.topics import admin_client
from tests.harness.waiting import block_on
from tests.system.faults.audit import assert_unharmed, gauge
from tests.system.faults.clients import Clients
from tests.system.faults.scripts import make_scripts
from tests.system.faults.stacks import HEARTBEAT_TIMEOUT, QUICK


@contextlib.contextmanager
def streams_that_must_not_move(brokers, model, folder, *flags):
    """With a spare engine, to which they would move if the outage were taken for a death."""
    with Stack(brokers, folder, *QUICK, *flags) as stack, Clients(stack) as clients:
        (
            stack.add_gateway(),
            stack.add_pipeline(),
            stack.add_script_engine(model),
            stack.add_script_engine(model),
        )
        stack.wait_ready()
        clients.keep_busy(make_scripts(tokens=30))
        yield stack
        clients.wait_flowing()
        records = assert_unharmed(clients)
        assert {record["attempts"] for record in records.values()} == {1}
        assert gauge(stack.wait_ready().pipelines[0], "tailrace_migrations_total") == 0


def test_a_broker_outage_is_not_taken_for_the_death_of_every_engine(script_model, tmp_path):
    with (
        Broker(tmp_path / "broker") as broker,
        streams_that_must_not_move(broker.wait_ready(), script_model, tmp_path) as stack,
    ):
        broker.kill()
        wait_for(lambda: not stack.gateways[0].is_ready(), "the gateway to say so")
        time.sleep(HEARTBEAT_TIMEOUT)  # The outage itself.
        broker.restart().wait_ready()


@pytest.mark.parametrize(("topic", "fault"), [("tokens", signal.SIGKILL), ("heartbeats", signal.SIGSTOP)])
def test_a_leader_dies_or_hangs_in_a_cluster_of_three(script_model, tmp_path, topic, fault):
    async def leader(stack):
        async with admin_client(stack.kafka) as admin:
            (described,) = await admin.describe_topics([stack.topic(topic)])
        return next(one["leader"] for one in described["partitions"] if one["partition"] == 0)

    quick_election = {"broker.session.timeout.ms": "4000", "broker.heartbeat.interval.ms": "500"}
    with contextlib.ExitStack() as exits:
        brokers = [exits.enter_context(broker) for broker in cluster(tmp_path, properties=quick_election)]
        with streams_that_must_not_move(brokers, script_model, tmp_path, "--replication-factor", 3) as stack:
            victim = brokers[block_on(leader(stack)) - 1]
            victim.signal(fault)
            stack.kafka = ",".join(broker.address for broker in brokers if broker is not victim)
