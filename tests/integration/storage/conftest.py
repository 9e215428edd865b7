import pytest

from tailrace_gateway.erasing.forgetting import Forgetting, Outcome
from tests.harness import Stack
from tests.integration.api.helpers import openai_client
from tests.integration.replay.conftest import cli  # noqa: F401

KEYS = ("ann", "bob", "cat")


@pytest.fixture(scope="package", params=["sqlite", "postgresql"])
def site(request, broker, script_model, tmp_path_factory):
    """One of each service. No engine ever serves the model `later`. Each key's client is an attribute."""
    url = request.getfixturevalue("postgres").new_database() if request.param == "postgresql" else None
    with Stack(broker, tmp_path_factory.mktemp("storage"), "--lanes", 2, database_url=url) as stack:
        flags = [*stack.files_flags, "--api-key", *(f"{name}=sk-{name}" for name in KEYS)]
        stack.add_script_engine(script_model)
        stack.add_pipeline()
        stack.add_gateway(*flags)
        stack.add_dispatcher(*flags, "--queued-models", "later")
        for name in KEYS:
            setattr(stack, name, openai_client(stack.url, f"sk-{name}"))
        yield stack.wait_ready()


@pytest.fixture
def erase(site, cli, monkeypatch):  # noqa: F811
    """Erases, but leaves the log alone. `tests/system/forgetting` waits for the trimming."""

    async def skip_trimming(_):
        return Outcome(None, 0)

    monkeypatch.setattr(Forgetting, "run", skip_trimming)

    def call(*flags):
        result = cli("erase", *site.kafka_flags, *site.database_flags, *flags)
        assert result.code == 0, result.err
        return result

    return call


@pytest.fixture
def record(site, cli):  # noqa: F811
    return lambda *flags: cli("record", *flags, *site.kafka_flags, *site.database_flags, "--prompts")


@pytest.fixture(scope="session")
def script_model(tiny_model):
    """These tests start many processes, and none of them depends on the tokenizer."""
    return tiny_model
