"""The per-user folder of downloads, shared by every broker on the machine."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tailrace_runtime.errors import UserError


def cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "tailrace"


@contextmanager
def filling(folder: Path) -> Iterator[None]:
    """Lock a cache folder while one process fills it. The others wait, and must then check it again."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = folder.with_name(folder.name + ".lock").open("w")
    except OSError as error:
        raise UserError(f"Cannot write to {folder} ({error.strerror}): set XDG_CACHE_HOME.") from None
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
