"""Tailrace installed outside the checkout, as docs/install.md says."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from uv import find_uv_bin

from tests.harness.ports import free_port
from tests.harness.processes import environment
from tests.harness.waiting import wait_gone
from tests.system.stack.support import ROOT, Up, assert_serves

PACKAGE_FOLDERS = ["agents", "cli", "gateway", "pipeline", "runtime", "schemas"]


def check(*command, cwd, input=None):
    env = environment({"UV_SYSTEM_CERTS": 1, "VIRTUAL_ENV": None, "PYTHONPATH": None})
    result = subprocess.run(
        [*map(str, command)], cwd=cwd, env=env, input=input, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def uv(*arguments, cwd, input=None):
    """Without configuration files, so that only what the package itself declares counts."""
    return check(find_uv_bin(), "--no-config", *arguments, cwd=cwd, input=input)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository that holds the working tree's packages."""
    folder = tmp_path_factory.mktemp("repository")
    for name in PACKAGE_FOLDERS:
        shutil.copytree(ROOT / name, folder / name)
    for file in [ROOT / "pyproject.toml", ROOT / ".gitignore", *ROOT.glob("README.md")]:
        shutil.copy(file, folder)
    settings = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for step in (["init", "-q"], ["add", "."], [*settings, "commit", "-qm", "Snapshot"]):
        check("git", *step, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    uv("build", "--wheel", "--python", sys.executable, "--out-dir", folder, repository, cwd=folder)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_every_file_of_every_package(wheel, repository):
    files = check("git", "ls-files", *PACKAGE_FOLDERS, cwd=repository).splitlines()
    with zipfile.ZipFile(wheel) as archive:
        assert {file.split("/", 1)[1] for file in files} <= set(archive.namelist())


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_up_works_from_an_install_without_extras(source, wheel, repository, script_flags, tmp_path):
    origin = wheel if source == "wheel" else f"git+{repository.as_uri()}"
    uv("venv", "--python", os.environ.get("INSTALL_TEST_PYTHON", sys.executable), "venv", cwd=tmp_path)
    uv("pip", "install", "--python", "venv", origin, cwd=tmp_path)
    command = [tmp_path / "venv/bin/tailrace"]

    without_torch = subprocess.run(
        [*command, "up", "--port", str(free_port())], env=environment(), capture_output=True, text=True
    )
    assert without_torch.returncode == 2
    assert "pip install" in without_torch.stderr and "[transformers]" in without_torch.stderr
    assert str(wheel if source == "wheel" else repository) in without_torch.stderr
    if source == "git":
        # An install from git builds the same wheel.
        return

    with Up(tmp_path, *script_flags, command=["sh", "-c", 'cd "$0" && exec "$@"', tmp_path, *command]) as up:
        assert_serves(up.wait_ready().url)
        descendants = up.descendants()
        assert up.interrupt() == 0
        wait_gone(descendants)
    assert "Traceback" not in up.log


def test_the_transformers_extra_resolves_without_an_override(wheel, tmp_path):
    pins = uv("pip", "compile", "-", cwd=tmp_path, input=f"{wheel}[transformers,parquet]")
    assert "\ntransformers==" in pins and "\nfaust-streaming==" in pins


@pytest.mark.skipif(sys.platform != "linux", reason="vLLM has wheels for Linux only")
def test_the_documented_command_for_a_gpu_host_resolves(repository, tmp_path):
    manual = (ROOT / "docs/install.md").read_text()
    commands = [
        "echo 'click>=8.4.2' > overrides.txt",
        'uv pip install --override overrides.txt "./tailrace[vllm]"',
    ]
    assert "\n".join(commands) in manual
    (tmp_path / "tailrace").symlink_to(repository)
    uv("venv", "--python", sys.executable, cwd=tmp_path)
    script = f'uv() {{ "$0" "$@" --dry-run 2>&1; }}; {" && ".join(commands)}'
    plan = check("sh", "-c", script, find_uv_bin(), cwd=tmp_path)
    assert "+ vllm==" in plan and "+ faust-streaming==" in plan
