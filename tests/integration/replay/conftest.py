import os
from types import SimpleNamespace

import pytest

from tailrace.main import main
from tests.harness import Stack, run, wait_for
from tests.harness.waiting import block_on
from tests.integration.replay.traffic import KEYS, TOTAL, drive


@pytest.fixture(scope="package")
def traffic(broker, script_model, tmp_path_factory):
    """The stack with its log of a thousand streams, what their clients were told, and their recording."""
    folder = tmp_path_factory.mktemp("traffic")
    with Stack(broker, folder, "--lanes", "2", "--engine-wait", "120") as stack:
        engine = stack.add_script_engine(script_model)
        stack.add_pipeline("--max-attempts", "10")
        stack.add_gateway(
            "--keep-alive", "600", "--api-key", *(f"{name}={key}" for name, key in KEYS.items())
        )
        stack.wait_ready()
        told = block_on(drive(stack.url, engine.restart))
        wait_for(lambda: len({record.key for record in stack.records("metrics")}) == TOTAL, "all the metrics")
        file = folder / "all.jsonl.gz"
        recorded = run("record", "--since", "1h", *stack.kafka_flags, "-o", file)
        assert (recorded.returncode, recorded.stderr) == (0, "Saved 1,000 streams.\n")
        yield SimpleNamespace(stack=stack, told={one.id: one for one in told}, file=file)


@pytest.fixture
def cli(capfd):
    """Runs a command in this process, which saves a second of imports each time."""

    def call(*arguments, **variables):
        with pytest.MonkeyPatch.context() as patch:
            for name in [name for name in os.environ if name.startswith("TAILRACE_")]:
                patch.delenv(name)
            for name, value in variables.items():
                patch.setenv(name, value)
            capfd.readouterr()
            code = main([*map(str, arguments)])
        out, err = capfd.readouterr()
        return SimpleNamespace(code=code, out=out, err=err, lines=out.split("\n")[:-1])

    return call
