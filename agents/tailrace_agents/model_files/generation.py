"""A model's defaults for sampling, as vLLM derives them."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tailrace_agents.model_files.folders import read_json
from tailrace_runtime.errors import UserError
from tailrace_runtime.service.settings import EngineSettings
from tailrace_schemas.records.job import Sampling

_KEYS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "max_new_tokens",
    "skip_special_tokens",
)


def generation_config(models_own: dict[str, Any], settings: EngineSettings) -> dict[str, Any]:
    """Return the config that --generation-config selects, with --override-generation-config applied."""
    chosen = models_own if settings.generation_config == "auto" else {}
    if _names_folder(settings):
        path = Path(settings.generation_config).expanduser() / "generation_config.json"
        if not path.exists():
            raise UserError(f"--generation-config is `auto`, `vllm` or a folder, and there is no {path}.")
        chosen = read_json(path)
    return chosen | settings.override_generation_config


def sampling_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config's sampling defaults. As in vLLM, `do_sample` is ignored."""
    defaults = {key: config[key] for key in _KEYS if config.get(key) is not None}
    if "max_new_tokens" in defaults:
        defaults["max_tokens"] = defaults.pop("max_new_tokens")
    try:
        checked = Sampling(**{"max_tokens": 1} | defaults)
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(f"The generation config's {problem['loc'][0]} is wrong: {problem['msg']}.") from None
    if "top_k" in defaults:
        defaults["top_k"] = max(checked.top_k, 0)
    # A number may have been given as text.
    return {
        key: getattr(checked, key, value) if isinstance(value, str) else value
        for key, value in defaults.items()
    }


def max_tokens_ceiling(config: dict[str, Any], settings: EngineSettings) -> int | None:
    """Return the operator's `max_new_tokens`, which is a limit. The model's own is only a default."""
    operators = config if _names_folder(settings) else settings.override_generation_config
    ceiling = operators.get("max_new_tokens")
    return None if ceiling is None else int(ceiling)


def _names_folder(settings: EngineSettings) -> bool:
    return settings.generation_config not in ("auto", "vllm")
