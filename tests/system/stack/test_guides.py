"""Follows each guide as a reader would, but on a `script` engine, a free port and the tests' broker."""

import contextlib
import os
import re
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
from uv import find_uv_bin

from tailrace_runtime.service.settings import EngineSettings
from tests.harness import Process, wait_for
from tests.harness.models import SMALL_MODEL
from tests.harness.ports import free_port
from tests.harness.processes import environment
from tests.system.stack.support import ROOT

GUIDES = ROOT / "docs/guides"
# The guides of one session share what the first of them has started.
SESSIONS = [
    ["first-answer", "be-on-call", "erase-a-user", "back-up"],
    ["replace-vllm-serve"],
    ["share-among-teams"],
    ["guard-a-stream", "write-a-stage"],
    ["run-agents"],
    ["roll-out-a-model"],
]
# These commands keep running, and say this when they are ready.
SERVERS = {"tailrace up": "Ctrl-C stops it", "tailrace engine": "Engine is ready", "server.py": "Serving on"}
SERVER_SETTINGS = {
    "TAILRACE_ENGINE": "script",
    "TAILRACE_SCRIPT_TEXT": "The wheel turns while the water runs.",
    "TAILRACE_MODEL": SMALL_MODEL,
    "TAILRACE_SERVED_MODEL_NAME": EngineSettings.model_fields["model"].default,
}


def unspaced(text):
    """A table's columns are as wide as its values."""
    return "".join(text.split())


class Terminal(contextlib.ExitStack):
    def __init__(self, folder, kafka):
        super().__init__()
        port, self._folder, self._kafka = free_port(), folder, kafka
        (folder / "examples").symlink_to(ROOT / "examples")
        (folder / "exports").touch()
        self._replacements = {
            "127.0.0.1:8000": f"127.0.0.1:{port}",
            "127.0.0.1:PORT": kafka,
            "make up": "tailrace up",
            "client.py": f"client.py --url http://127.0.0.1:{port}",
            ".venv-uv/bin/uv pip install --python .venv": f"{find_uv_bin()} pip install --target packages",
        }
        self._env = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": os.pathsep.join([*filter(None, [os.getenv("PYTHONPATH")]), f"{folder}/packages"]),
            "TAILRACE_PORT": port,
            "TAILRACE_LANES": 2,
            "TAILRACE_URL": f"http://127.0.0.1:{port}",
            "TAILRACE_PREFIX": f"guide-{uuid.uuid4().hex[:8]}",
        }

    def follow(self, guide):
        for language, block in re.findall(
            r"^```(\w+)\n(.*?)^```", guide.read_text(), re.DOTALL | re.MULTILINE
        ):
            for written, used in self._replacements.items():
                block = block.replace(written, used)
            if language == "toml":
                (self._folder / block.split()[1]).write_text(block)
            elif language == "python":
                self._run(f"python - <<'END'\n{block}END")
            elif language == "console":
                for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", block, re.MULTILINE):
                    self._expect(command, shown)
            elif language == "sh":
                ready = next((line for command, line in SERVERS.items() if command in block), None)
                self._start(block, ready) if ready else self._run(block)

    def _shell(self, commands):
        return ["bash", "-ec", f"cd {self._folder}; . ./exports; {commands}"]

    def _run(self, commands):
        shell = self._shell(f"{commands}\nexport -p > exports")
        done = subprocess.run(shell, env=environment(self._env), capture_output=True, text=True, timeout=240)
        assert done.returncode == 0, f"{commands}\n{done.stdout}{done.stderr}"
        print(f"$ {commands}\n{done.stdout}")
        return done.stdout

    def _expect(self, command, shown):
        """Usage and metrics records come a moment after an answer, so a reader may have to ask again."""
        pattern = re.compile(".*".join(re.escape(unspaced(part)) for part in shown.split("…")))
        wait_for(
            lambda: pattern.fullmatch(unspaced(self._run(command))), f"`{command}` to print {shown}", 30, 1
        )

    def _start(self, command, ready):
        env = self._env | SERVER_SETTINGS | {"TAILRACE_KAFKA": self._kafka}
        log = self._folder / f"{uuid.uuid4().hex[:8]}.log"
        server = self.enter_context(Process(self._shell(f"exec {command}"), log, env))
        server.wait_until(lambda: ready in server.log, f"`{command}` to be ready")


@pytest.mark.parametrize("names", SESSIONS, ids=lambda names: names[0])
def test_a_guide_works_as_written(broker, tmp_path, names):
    with Terminal(tmp_path, broker.address) as terminal:
        for name in names:
            terminal.follow(GUIDES / f"{name}.md")


def test_every_guide_is_followed():
    assert {name for names in SESSIONS for name in names} == {guide.stem for guide in GUIDES.glob("*.md")}
