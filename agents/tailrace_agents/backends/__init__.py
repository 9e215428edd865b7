"""The back ends. Each is imported only when chosen, since two of them bring in torch."""

import ctypes
import importlib
import importlib.util
import os
from pathlib import Path

from tailrace_agents.backends.base import Backend
from tailrace_runtime.errors import UserError
from tailrace_runtime.service.extras import install_command
from tailrace_runtime.service.settings import EngineSettings

# Each back end's module, its class, and the packages that come with the extra of the same name.
_BACKENDS: dict[str, tuple[str, str, tuple[str, ...]]] = {
    "vllm": ("vllm", "VllmBackend", ("vllm",)),
    "transformers": ("transformers", "TransformersBackend", ("torch", "transformers", "llguidance")),
    "upstream": ("upstream", "UpstreamBackend", ()),
    "script": ("script", "ScriptBackend", ()),
}


def choose_backend(settings: EngineSettings) -> tuple[str, type[Backend]]:
    """Return the back end's name and class. Heavy imports wait for `Backend.start`, so this is quick."""
    name: str = settings.engine
    if name == "auto":
        name = "vllm" if _installed("vllm") and has_gpu() else "transformers"
    module, backend, packages = _BACKENDS[name]
    if settings.engine_args and name != "vllm":
        flag = settings.engine_args[0].split("=")[0]
        raise UserError(f"Unknown option {flag}: vLLM's own options need --engine vllm, and this is {name}.")
    if settings.upstream_url and name != "upstream":
        raise UserError(f"--upstream-url needs --engine upstream, and this is {name}.")
    if (settings.script_cache_tokens or settings.script_prefill_rate) and name != "script":
        raise UserError(
            f"--script-cache-tokens and --script-prefill-rate need --engine script, and this is {name}."
        )
    if settings.script_prefill_chunk and not settings.script_prefill_rate:
        raise UserError("--script-prefill-chunk needs --script-prefill-rate.")
    if settings.role != "both" and name not in ("vllm", "script"):
        raise UserError(f"--role {settings.role} needs --engine vllm or script, and this is {name}.")
    if settings.lora_modules and name == "upstream":
        raise UserError(
            "Give --lora-modules to `vllm serve` itself: the upstream engine serves its adapters."
        )
    if settings.lora_modules and name == "transformers":
        packages += ("peft",)
    if missing := [package for package in packages if not _installed(package)]:
        raise UserError(f"The {name} engine needs {', '.join(missing)}: run `{install_command(name)}`.")
    return name, getattr(importlib.import_module(f"{__name__}.{module}"), backend)


def has_gpu() -> bool:
    """Ask the driver, because torch takes seconds to import."""
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):
        return False
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return Path("/dev/kfd").exists()  # AMD's driver.
    count = ctypes.c_uint(0)
    if nvml.nvmlInit_v2() == 0:
        nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
        nvml.nvmlShutdown()
    return count.value > 0


def _installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None
