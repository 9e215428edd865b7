import pytest

from tests.harness import Stack
from tests.system.faults.clients import Clients
from tests.system.faults.stacks import QUICK, restore


@pytest.fixture(scope="package")
def _shared(broker, script_model, tmp_path_factory):
    with Stack(broker, tmp_path_factory.mktemp("faults"), *QUICK) as stack:
        for _ in range(2):
            stack.add_gateway("--stall-timeout", 3, "--routing", "conversation")
            stack.add_pipeline()
            stack.add_script_engine(script_model, "--drain-timeout", 1)
        yield stack


@pytest.fixture
def pairs(_shared):
    """Two of each service, on two lanes. Whatever a test stops is started again for the next."""
    return restore(_shared)


@pytest.fixture
def clients(pairs):
    with Clients(pairs) as clients:
        yield clients
