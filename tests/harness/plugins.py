"""Environments that change one process from outside: a plug-in, an injected fault, or a wrong clock."""

import os
from pathlib import Path

from tests.harness.programs import missing


def _on_path(folder):
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


def running_first(folder, source):
    """Python runs `source` before the program."""
    folder.mkdir(parents=True)
    (folder / "sitecustomize.py").write_text(source)
    return _on_path(folder)


def with_format(folder, source):
    """An installed package adds the format that `source` assigns to `ROW`."""
    (info := folder / "acme-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[tailrace.formats]\nacme = acme:ROW\n")
    (folder / "acme.py").write_text(source)
    return _on_path(folder)


def clock_set_by(file):
    """The wall clock is off by what the file says, such as `+2h`, and follows changes to it."""
    if not (library := next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)):
        missing("libfaketime")
    return {
        "LD_PRELOAD": library,
        "FAKETIME_TIMESTAMP_FILE": file,
        "FAKETIME_CACHE_DURATION": 1,
        "FAKETIME_DONT_FAKE_MONOTONIC": 1,
        # Otherwise timed waits return at once, and a thread that waits for the GIL spins.
        "FAKETIME_FORCE_MONOTONIC_FIX": 0,
    }
