"""One stack, in which each team has other guards."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import Stack
from tests.harness.ports import free_port
from tests.harness.programs import program
from tests.integration.api.helpers import http_client
from tests.integration.guards.support import Moderator
from tests.integration.kinds.samples import make_classifier

EXAMPLE = Path(__file__).parents[3] / "examples/house-style"
TEAMS = ("free", "output", "input", "judged", "itself", "styled")
RULES = r"""
[card]
detect = "card"
teams = ["output", "judged"]

[codename]
pattern = '(?i)projekt\s+r[ée]iher'
action = "block"
teams = ["output", "input"]
on = ["input", "output"]

[watched]
words = ["tide"]
action = "flag"
teams = ["output"]

[loop]
detect = "loop"
teams = ["output"]

[sent-card]
detect = "card"
on = "input"
teams = ["input"]

[other-model]
words = ["water"]
action = "block"
on = ["input", "output"]
models = ["another"]

[abuse]
moderation_url = "{moderator}"
api_key_env = "MODERATOR_KEY"
categories = ["insult"]
threshold = 0.5
timeout = 100
on = ["input", "output"]
teams = ["judged"]

[own-judge]
moderation_url = "http://127.0.0.1:{port}/v1/moderations"
model = "judge"
api_key_env = "OWN_KEY"
on = ["input", "output"]
teams = ["itself"]

[house-style]
stage = "house_style"
spellings = {{ color = "colour" }}
teams = ["styled"]
"""


@pytest.fixture(scope="package")
def moderator():
    with Moderator() as server:
        yield server


@pytest.fixture(scope="package")
def with_example(tmp_path_factory):
    """The environment of a process that has the example's package installed."""
    folder = tmp_path_factory.mktemp("installed")
    install = [
        program("uv"),
        "pip",
        "install",
        "--quiet",
        "--python",
        sys.executable,
        "--target",
        folder,
        EXAMPLE,
    ]
    subprocess.run(install, check=True, env=os.environ | {"UV_SYSTEM_CERTS": "1"})
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


@pytest.fixture(scope="package")
def guarded(broker, script_model, moderator, with_example, tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("guards"), free_port()
    env = with_example | {"MODERATOR_KEY": "of-the-moderator", "OWN_KEY": "itself"}
    with Stack(broker, folder, env=env) as stack:
        stack.rules_file = folder / "guards.toml"
        stack.rules_file.write_text(RULES.format(moderator=moderator.url, port=port))
        stack.flags = [
            *stack.files_flags,
            *(part for team in TEAMS for part in ("--api-key", f"{team}={team}")),
        ]
        stack.add_gateway(*stack.flags, "--guards-file", stack.rules_file, port=port)
        stack.add_dispatcher(*stack.flags, "--guards-file", stack.rules_file)
        stack.add_pipeline(), stack.add_script_engine(script_model)
        stack.add_engine(
            "--engine", "script", *make_classifier(folder / "judge"), "--served-model-name", "judge"
        )
        yield stack.wait_ready()


@pytest.fixture
def as_team(guarded):
    clients = []

    def client(team):
        clients.append(http_client(guarded.url))
        clients[-1].headers["Authorization"] = f"Bearer {team}"
        return clients[-1]

    yield client
    for one in clients:
        one.close()
