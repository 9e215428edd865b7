import pytest

from tests.harness import Stack
from tests.web.console.support import KEYS


@pytest.fixture(scope="module")
def keyed(broker, script_model, tmp_path_factory):
    """A stack whose first gateway has API keys and files, and whose second has neither."""
    with Stack(broker, tmp_path_factory.mktemp("console")) as stack:
        keys = [part for name, key in KEYS.items() for part in ("--api-key", f"{name}={key}")]
        stack.add_script_engine(script_model, "--drain-timeout", "0")
        stack.add_pipeline()
        stack.add_dispatcher(*stack.files_flags)
        stack.add_gateway(*keys, *stack.files_flags)
        stack.add_gateway()
        yield stack.wait_ready()
