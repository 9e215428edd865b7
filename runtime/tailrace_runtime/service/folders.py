"""The folders in which Tailrace keeps data on this machine."""

import os
from pathlib import Path

from tailrace_runtime.errors import UserError


def data_home() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share").absolute() / "tailrace"


def make_private(folder: Path) -> Path:
    """Create a folder that only this user can enter. An existing folder keeps its permissions."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise unusable(folder, error) from None
    return folder


def unusable(folder: Path, error: OSError) -> UserError:
    advice = "set XDG_DATA_HOME" if folder.is_relative_to(data_home()) else "choose another --data-dir"
    return UserError(f"Cannot use {folder} as the data folder ({error.strerror}): {advice}.")
