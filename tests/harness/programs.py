"""Finds the programs and packages that tests need. Where one is missing, a test skips, but in CI it fails."""

import importlib.util
import os
import shutil
import sys
from pathlib import Path

import pytest

PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])


def missing(what):
    if os.environ.get("CI"):
        pytest.fail(f"CI must install {what}", pytrace=False)
    pytest.skip(f"needs {what}", allow_module_level=True)


def program(name):
    return shutil.which(name, path=PATH) or missing(name)


def needs(*packages):
    """Checks without importing them, which takes seconds."""
    for package in packages:
        if importlib.util.find_spec(package) is None:
            missing(package)
