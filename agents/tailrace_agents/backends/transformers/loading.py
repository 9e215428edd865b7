"""Puts a model on its device, in the right type."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers.utils import logging as transformers_logging

from tailrace_agents.model_files.folders import first_line
from tailrace_agents.model_files.versions import dtype_name
from tailrace_runtime.errors import UserError
from tailrace_runtime.service.settings import EngineSettings

_MAX_FLOAT32_PARAMETERS = 2_000_000_000
_PROGRESS_SECONDS = 0.05
# A container's memory limit is in one of these, under cgroup v2 or v1.
_MEMORY_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
_DTYPES = ("auto", "bfloat16", "float", "float16", "float32", "half")


def load_model(auto_class: Any, folder: Path, settings: EngineSettings) -> Any:
    if settings.dtype not in _DTYPES:
        raise UserError(f"Unknown --dtype {settings.dtype}: use one of {', '.join(_DTYPES)}.")
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    transformers_logging.disable_progress_bar()
    try:
        model = auto_class.from_pretrained(
            folder, dtype=dtype_name(settings.dtype), trust_remote_code=settings.trust_remote_code
        ).to(device)
    except Exception as error:
        raise cannot_run(settings, error) from error
    return model.float() if settings.dtype == "auto" and _wants_float32(model) else model


def report_progress(model: Any, progress: Callable[[], object]) -> None:
    """Have the model call `progress` as its layers finish, since one step can take minutes on a CPU."""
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


def free_memory() -> int:
    """Return the bytes that this process can still take, from the machine and within its container."""
    limits = [file.read_text().strip() for file in _MEMORY_LIMITS if file.exists()]
    used = psutil.Process().memory_info().rss
    left = [max(int(limit) - used, 0) for limit in limits if limit != "max"]
    return int(min([psutil.virtual_memory().available, *left]))


def use_this_thread() -> None:
    if "OMP_NUM_THREADS" not in os.environ:
        # Threads that wait for each other lose badly when the broker or the gateway takes a core.
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        torch.set_num_threads(max(1, min(torch.get_num_threads(), cores // 2)))


def _wants_float32(model: Any) -> bool:
    """Prefer float32 on a CPU without bfloat16 instructions, where it prefills several times faster."""
    if model.device.type != "cpu" or model.num_parameters() > _MAX_FLOAT32_PARAMETERS:
        return False
    native = any(has for feature, has in torch.cpu.get_capabilities().items() if "bf16" in feature)
    return not (native and model.dtype == torch.bfloat16)
