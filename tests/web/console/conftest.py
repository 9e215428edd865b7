import pytest

from tests.harness import Stack
from tests.web.console.support import KEYS


@pytest.fixture(scope="module")
def keyed(broker, script_model, tmp_path_factory):
    """A stack whose first gateway has API keys, and whose second has none."""
    with Stack(broker, tmp_path_factory.mktemp("console")) as stack:
        stack.add_script_engine(script_model, "--drain-timeout", "0")
        stack.add_pipeline()
        stack.add_gateway(*(part for name, key in KEYS.items() for part in ("--api-key", f"{name}={key}")))
        stack.add_gateway()
        yield stack.wait_ready()
