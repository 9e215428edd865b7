"""Puts a model on its device, in the right type."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers.utils import logging as transformers_logging

from tailrace_agents.model_files.folders import first_line
from tailrace_runtime.errors import UserError
from tailrace_runtime.settings import EngineSettings

_MAX_FLOAT32_PARAMETERS = 2_000_000_000
_PROGRESS_SECONDS = 0.05
# vLLM's names beside torch's.
_DTYPES = {"half": "float16", "float": "float32"} | {n: n for n in ("auto", "float16", "bfloat16", "float32")}


def load_model(auto_class: Any, folder: Path, settings: EngineSettings) -> Any:
    if settings.dtype not in _DTYPES:
        raise UserError(f"Unknown --dtype {settings.dtype}: use one of {', '.join(sorted(_DTYPES))}.")
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    transformers_logging.disable_progress_bar()
    try:
        model = auto_class.from_pretrained(
            folder, dtype=_DTYPES[settings.dtype], trust_remote_code=settings.trust_remote_code
        ).to(device)
    except Exception as error:
        raise cannot_run(settings, error) from error
    return model.float() if settings.dtype == "auto" and _wants_float32(model) else model


def report_progress(model: Any, progress: Callable[[], object]) -> None:
    """Has the model call `progress` as its layers finish, since one step can take minutes on a CPU."""
    due = 0.0

    def finished(*_: object) -> None:
        nonlocal due
        if (now := time.monotonic()) >= due:
            due = now + _PROGRESS_SECONDS
            progress()

    for module in model.modules():
        if next(module.parameters(recurse=False), None) is not None:
            module.register_forward_hook(finished)


def cannot_run(settings: EngineSettings, error: Exception) -> UserError:
    return UserError(f"transformers cannot run {settings.model}: {first_line(error)}.")


def use_this_thread() -> None:
    if "OMP_NUM_THREADS" not in os.environ:
        # Threads that wait for each other lose badly when the broker or the gateway takes a core.
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        torch.set_num_threads(max(1, min(torch.get_num_threads(), cores // 2)))


def _wants_float32(model: Any) -> bool:
    """A CPU with no instructions for bfloat16 reads a prompt several times faster in float32."""
    if model.device.type != "cpu" or model.num_parameters() > _MAX_FLOAT32_PARAMETERS:
        return False
    native = any(has for feature, has in torch.cpu.get_capabilities().items() if "bf16" in feature)
    return not (native and model.dtype == torch.bfloat16)
