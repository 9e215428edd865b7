"""Deaths that the machine knows of at once. The timeout is so long that it could rescue no stream here."""

import pytest

from tests.harness import Stack, wait_for
from tests.system.faults.audit import assert_unharmed, gauge
from tests.system.faults.clients import Clients
from tests.system.faults.scripts import filler
from tests.system.faults.stacks import busiest, frozen, restore


@pytest.fixture(scope="module")
def _patient(broker, script_model, tmp_path_factory):
    with Stack(broker, tmp_path_factory.mktemp("deaths"), "--lanes", 2) as stack:
        stack.add_gateway("--heartbeat-timeout", 3000)
        for _ in range(2):
            stack.add_pipeline("--heartbeat-timeout", 3000)
            stack.add_script_engine(script_model)
        yield stack


@pytest.fixture
def clients(_patient):
    with Clients(restore(_patient)) as clients:
        yield clients


def start_long_stream(clients):
    return clients.start(clients.rehearse([filler(100)])[0]).wait_started()


def test_a_killed_engines_watcher_tells_of_it(clients):
    call = start_long_stream(clients)
    busiest(clients.stack, "engines").kill()
    assert assert_unharmed(clients)[call]["attempts"] == 2


def test_where_the_watcher_dies_too_the_restarted_engine_tells(clients):
    call, engine = start_long_stream(clients), busiest(clients.stack, "engines")
    (watcher,) = engine.descendants()
    watcher.kill()
    engine.restart()
    assert assert_unharmed(clients)[call]["attempts"] == 2


def test_a_frozen_engine_is_not_taken_for_dead_by_a_newcomer(clients, script_model):
    call, stack = start_long_stream(clients), clients.stack
    with frozen(busiest(stack, "engines")):
        newcomer = stack.add_script_engine(script_model).wait_ready()
    assert assert_unharmed(clients)[call]["attempts"] == 1
    assert newcomer.terminate() == 0
    stack.engines.remove(newcomer)


def test_a_restarted_worker_takes_its_lanes_back_with_no_rebalance(clients):
    call, stack = start_long_stream(clients), clients.stack
    worker = busiest(stack, "pipelines")
    (other,) = set(stack.pipelines) - {worker}
    deals = other.log.count("Pipeline has lanes")
    worker.restart()
    assert assert_unharmed(clients)[call]["attempts"] == 1
    wait_for(lambda: gauge(worker, "tailrace_pipeline_lanes") == 1)
    assert other.log.count("Pipeline has lanes") == deals
