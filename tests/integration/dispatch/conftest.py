import pytest

from tests.harness import Stack
from tests.integration.api.helpers import openai_client

KEYS = """
ann = "sk-ann"
bob = "sk-bob"
leaver = "sk-leaver"

[narrow]
key = "sk-narrow"
models = ["other"]

[left-twin]
key = "sk-left-twin"
cache_group = "ann"

[right-twin]
key = "sk-right-twin"
cache_group = "ann"
"""


@pytest.fixture(scope="package")
def fleet(broker, script_model, tmp_path_factory):
    """Two gateways, a dispatcher, and an engine of four slots. No engine ever serves the model `later`."""
    folder = tmp_path_factory.mktemp("fleet")
    (folder / "keys.toml").write_text(KEYS)
    with Stack(broker, folder, "--lanes", 2) as stack:
        flags = [*stack.files_flags, "--api-keys-file", folder / "keys.toml"]
        stack.add_script_engine(script_model, "--max-num-seqs", 4, "--script-cache-tokens", 100_000)
        stack.add_pipeline()
        stack.add_gateway(*flags), stack.add_gateway(*flags)
        stack.add_dispatcher(*flags, "--queued-models", "later")
        yield stack.wait_ready()


@pytest.fixture(scope="package")
def ann(fleet):
    with openai_client(fleet.url, "sk-ann") as client:
        yield client


@pytest.fixture(scope="package")
def bob(fleet):
    with openai_client(fleet.url, "sk-bob") as client:
        yield client


@pytest.fixture(scope="module")
def fragile(broker, script_model, tmp_path_factory):
    """One of each service and no keys, for a module that kills them."""
    with Stack(broker, tmp_path_factory.mktemp("fragile"), "--lanes", 2, "--engine-wait", 2) as stack:
        stack.add_script_engine(script_model, "--max-num-seqs", 2)
        stack.add_pipeline()
        stack.add_gateway(*stack.files_flags)
        stack.add_dispatcher(*stack.files_flags, "--queued-models", "later")
        with openai_client(stack.wait_ready().url) as stack.client:
            yield stack


@pytest.fixture(scope="session")
def script_model(tiny_model):
    """These tests start many processes, and none of them depends on the tokenizer."""
    return tiny_model
