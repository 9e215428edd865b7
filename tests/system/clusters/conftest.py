"""What happens to real clusters: topics are deleted, restored, limited, compressed, paused or far away."""

import pytest

from tests.harness import Stack
from tests.harness.distant import DistantBroker
from tests.system.clusters.support import start
from tests.system.faults.clients import Clients


@pytest.fixture(scope="module")
def distant(tmp_path_factory):
    with DistantBroker(tmp_path_factory.mktemp("distant")) as broker:
        yield broker.wait_ready()


@pytest.fixture
def one_of_each(broker, script_model, tmp_path):
    with Stack(broker, tmp_path, "--lanes", 2) as stack:
        yield start(stack, script_model)


@pytest.fixture
def clients(one_of_each):
    with Clients(one_of_each) as clients:
        yield clients
