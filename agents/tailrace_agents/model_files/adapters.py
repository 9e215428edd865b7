"""Finds the adapters of `--lora-modules`, and checks them against the model before any back end sees them."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from tailrace_agents.model_files.card import language_config, served_names
from tailrace_agents.model_files.folders import ModelSource, first_line, read_json
from tailrace_runtime.errors import UserError
from tailrace_runtime.service.settings import EngineSettings

ADAPTER_FILES = _CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_IN_A_LAYER = re.compile(r"\.layers\.(\d+)\..*\.(\w+)\.lora_([AB])\.weight")
# These matrices have one side as long as the model's hidden state.
_READ_THE_STATE = ("q_proj", "k_proj", "v_proj", "qkv_proj", "gate_proj", "up_proj", "gate_up_proj")
_WRITE_THE_STATE = ("o_proj", "down_proj")


class Adapter(NamedTuple):
    name: str
    folder: Path
    rank: int


def find_adapters(settings: EngineSettings) -> list[Adapter]:
    """Find the adapters. This blocks, and may download them."""
    adapters = [_find(*_name_and_path(given), settings) for given in settings.lora_modules]
    names = [*served_names(settings), *(adapter.name for adapter in adapters)]
    if repeated := next((adapter.name for adapter in adapters if names.count(adapter.name) > 1), None):
        raise UserError(f"--lora-modules: the name {repeated!r} is taken by the model or another adapter.")
    return adapters


def adapter_mismatch_error(adapter: Adapter, settings: EngineSettings, reason: str) -> UserError:
    return UserError(
        f"The adapter {adapter.name!r} in {adapter.folder} does not fit {settings.model}: {reason}."
    )


def check_shapes(adapter: Adapter, settings: EngineSettings) -> None:
    """Refuse an adapter of another model. vLLM would silently pad a smaller model's adapter with zeros."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(adapter.folder / _WEIGHTS, framework="numpy") as weights:
            shapes = {key: weights.get_slice(key).get_shape() for key in weights.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise UserError(f"{adapter.folder / _WEIGHTS} is damaged: {first_line(error)}.") from None
    config = language_config(read_json(ModelSource.of_model(settings).fetch(["config.json"]) / "config.json"))
    for key, shape in shapes.items():
        if not (found := _IN_A_LAYER.search(key)) or "vision" in key or len(shape) != 2:
            continue
        layer, matrix, half = int(found[1]), found[2], found[3]
        if layer >= config.get("num_hidden_layers", layer + 1):
            raise adapter_mismatch_error(adapter, settings, f"the model has no layer {layer}")
        width = shape[1] if half == "A" else shape[0]
        is_state = matrix in (_READ_THE_STATE if half == "A" else _WRITE_THE_STATE)
        if is_state and width != config.get("hidden_size", width):
            raise adapter_mismatch_error(
                adapter, settings, f"it is for a hidden size of {width}, not {config['hidden_size']}"
            )


def _name_and_path(given: str) -> tuple[str, str]:
    """Parse NAME=PATH, or the JSON object that vLLM also takes."""
    try:
        fields = json.loads(given) if given.startswith("{") else None
        name, path = (fields["name"], fields["path"]) if fields else given.split("=", 1)
    except (ValueError, LookupError):
        name = path = ""
    if not (name and path):
        raise UserError(f"--lora-modules takes NAME=PATH, and got {given!r}.")
    return str(name), str(path)


def _find(name: str, path: str, settings: EngineSettings) -> Adapter:
    try:
        folder = ModelSource(path, None, settings).fetch([_CONFIG, _WEIGHTS])
    except UserError as error:
        raise UserError(f"The adapter {name!r} is missing. {error}") from None
    if lacking := [file for file in ADAPTER_FILES if not (folder / file).exists()]:
        raise UserError(f"The adapter {name!r} is missing: {path} has no {lacking[0]}.")
    config = read_json(folder / _CONFIG)
    if config.get("peft_type", "LORA") != "LORA" or not isinstance(config.get("r"), int):
        raise UserError(f"The adapter {name!r} in {path} is not LoRA, the only kind that is supported.")
    return Adapter(name, folder.resolve(), config["r"])
