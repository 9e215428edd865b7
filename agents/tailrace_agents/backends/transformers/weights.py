"""Downloads one set of weights, and none of the other formats that a repository may hold."""

import logging
from pathlib import Path

from tailrace_agents.model_files.folders import fetch, read_json
from tailrace_runtime.errors import UserError
from tailrace_runtime.settings import EngineSettings

log = logging.getLogger(__name__)


def fetch_weights(settings: EngineSettings) -> Path:
    log.info("Loading %s; weights that are not in the cache are downloaded first.", settings.model)
    code = ["*.py"] if settings.trust_remote_code else []
    for name in ("model.safetensors", "pytorch_model.bin"):
        index = f"{name}.index.json"
        folder = _fetch(settings, [name, index, "config.json", *code])
        if (folder / name).exists():
            return folder
        if shards := sorted(set(read_json(folder / index).get("weight_map", {}).values())):
            return _fetch(settings, shards)
    raise UserError(f"{settings.model} has no weights that transformers reads, such as model.safetensors.")


def _fetch(settings: EngineSettings, files: list[str]) -> Path:
    """Shows progress only where there is something to wait for."""
    cached = fetch(settings.model, settings.revision, ["config.json"]) / files[0]
    return fetch(settings.model, settings.revision, files, progress=not cached.exists())
