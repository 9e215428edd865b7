import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.harness import Stack, wait_for
from tests.harness.tiny_model import write_model
from tests.integration.api.helpers import http_client
from tests.integration.replay.conftest import cli  # noqa: F401
from tests.integration.rollouts.support import ROUTES
from tests.integration.storage.conftest import erase  # noqa: F401

FILES = {
    "routes": ROUTES,
    "api-keys": """
        ann = "ann"
        bob = "bob"
        cleo = "cleo"
        narrow = { key = "narrow", models = ["even", "shadowed", "half-down", "m"] }
        aliased = { key = "aliased", models = ["even"] }
        thrifty = { key = "thrifty", requests_per_minute = 3, tokens_per_month = 9999 }
    """,
    "prices": "next.input = 1e6\neven.input = 2e6",
    "guards": """
        mail = { detect = "email", action = "redact", on = "input", models = ["shadowed"] }
        by-route = { words = "heron", action = "redact", models = ["even"] }
        [by-target]
        words = "otter"
        action = "redact"
        on = ["input", "output"]
        models = ["next"]
        teams = ["bob"]
    """,
}


@pytest.fixture(scope="package")
def candidate(tmp_path_factory):
    """A model whose tokens are bytes, with other ids than `tiny_model` gives them."""
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=True)
    tokenizer = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return write_model(tmp_path_factory.mktemp("candidate"), tokenizer)


@pytest.fixture(scope="package")
def site(broker, tiny_model, candidate, tmp_path_factory):
    """Serves m@v1, m@v2, and the candidate as `next`, with two slots and a short context."""
    with Stack(broker, folder := tmp_path_factory.mktemp("rollouts")) as stack:
        flags = [*stack.files_flags, "--engine-wait", 1]
        for name, text in FILES.items():
            (folder / f"{name}.toml").write_text(text)
            flags += [f"--{name}-file", folder / f"{name}.toml"]
        for version in ("v1", "v2"):
            stack.add_script_engine(tiny_model, "--model-version", version)
        stack.add_engine(
            *("--engine", "script", "--model", candidate, "--served-model-name", "next"),
            *("--max-num-seqs", 2, "--max-model-len", 2000),
        )
        stack.add_pipeline(), stack.add_dispatcher(*flags), stack.add_gateway(*flags)
        stack.wait_ready()
        gateway = stack.gateways[0]
        wait_for(lambda: gateway.is_ready() and "No engine serves" in gateway.log, "a complete roster")
        yield stack


@pytest.fixture(scope="package")
def http(site):
    with http_client(site.url) as client:
        client.headers["x-api-key"] = "ann"
        wait_for(lambda: client.get("/v1/models/next").status_code == 200)
        yield client
