"""Earlier releases, installed from this repository's history."""

import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from tests.harness.processes import environment

ROOT = Path(__file__).resolve().parents[2]
FIRST_RELEASE = "b667ad74fd8a011044390235a399b054690b10d1"
QUEUE_RELEASE = "63594e7d87c229695d16b7a370c0c9b8ea37574a"


def install_release(commit, folder):
    """Returns the variables under which `tailrace` is that release. Its dependencies are among today's."""
    if subprocess.run(["git", "cat-file", "-e", commit], cwd=ROOT).returncode:
        pytest.skip("needs a clone with the history")
    install = [find_uv_bin(), "pip", "install", "--python", sys.executable, "--no-deps", "--target", folder]
    source = f"tailrace @ git+{ROOT.as_uri()}@{commit}"
    subprocess.run([*install, source], env=environment({"UV_SYSTEM_CERTS": 1}), cwd=folder, check=True)
    return {"PYTHONPATH": folder}
