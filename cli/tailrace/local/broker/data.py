"""Chooses and locks the folder in which `tailrace up` or `tailrace broker` keeps its data."""

import fcntl
import itertools
import os
import shutil
from pathlib import Path

from tailrace.local.broker.cache import cache_dir, filling
from tailrace_runtime.errors import UserError
from tailrace_runtime.service.folders import data_home, make_private, unusable


def try_lock(folder: Path, name: str) -> int | None:
    """Return a descriptor that holds the lock while it is open, or None if another process has the lock."""
    try:
        lock = os.open(make_private(folder) / name, os.O_CREAT | os.O_WRONLY, 0o600)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        return None
    except OSError as error:
        raise unusable(folder, error) from None
    return lock


def folder_for_port(command: str, port: int) -> Path:
    """Return the port's own folder, so that commands that run side by side find their own data again.

    Port 0 means any port, so such a command takes the first numbered folder that is not in use.
    """
    if port:
        return make_private(data_home() / f"{command}-{port}")
    folders = (data_home() / f"{command}-0-{number}" for number in itertools.count(1))
    return next(folder for folder in folders if try_lock(folder, f"{command}.lock") is not None)


def files_for_prefix(prefix: str) -> Path:
    """Return the folder that every `up --kafka` of one deployment shares, since they share its batches."""
    folder, cached = make_private(data_home() / "files") / prefix, cache_dir() / "files" / prefix
    # Earlier releases kept these files in the cache, which may be emptied at any time.
    if cached.is_dir():
        with filling(folder):
            if not any(folder.iterdir()):
                _move(cached, folder)
    return folder


def _move(source: Path, target: Path) -> None:
    """Move a folder so that the target appears whole or not at all, even on another disk."""
    draft = target.with_name(f"{target.name}~")
    try:
        shutil.rmtree(draft, ignore_errors=True)
        shutil.copytree(source, draft)
        draft.replace(target)
    except OSError as error:
        raise UserError(f"Cannot move the files in {source} to {target} ({error!s:.200}).") from None
    shutil.rmtree(source, ignore_errors=True)
