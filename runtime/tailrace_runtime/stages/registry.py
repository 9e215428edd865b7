"""Finds the stages that installed packages add."""

from functools import cache
from importlib.metadata import entry_points
from typing import Any

from tailrace_runtime.errors import UserError
from tailrace_runtime.stages.interface import Stage

ENTRY_POINTS = "tailrace.stages"


@cache
def installed_stages() -> dict[str, Any]:
    return {entry.name: entry for entry in entry_points(group=ENTRY_POINTS)}


def new_stage(name: str, settings: dict[str, Any]) -> Stage:
    if name not in (installed := installed_stages()):
        known = ", ".join(sorted(installed)) or "none"
        raise UserError(f"The stage {name!r} is not installed. Installed stages: {known}.")
    try:
        stage = installed[name].load()(**settings)
    except Exception as error:
        raise UserError(f"The stage {name!r} cannot be created: {error!r}.") from error
    if not isinstance(stage, Stage):
        raise UserError(f"The entry point {name!r} does not give a Stage.")
    return stage
