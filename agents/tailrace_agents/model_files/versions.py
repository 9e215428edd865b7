"""Derives a version from an engine's weights and options, so that no stream moves to another model."""

import hashlib
import json
import logging
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tailrace_agents.model_files.adapters import ADAPTER_FILES, find_adapters
from tailrace_agents.model_files.folders import ModelSource, read_json
from tailrace_agents.model_files.upstream import ask_upstream
from tailrace_runtime.service.settings import EngineSettings

log = logging.getLogger(__name__)

# These are in the order in which back ends prefer them.
WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_OTHER_WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.gguf")
_SHA256 = re.compile(r"[0-9a-f]{64}")
# These keys of config.json only describe how it was saved. The back end reports the dtype that it uses.
_IGNORED_CONFIG = ("dtype", "torch_dtype", "transformers_version", "_name_or_path")
_DTYPE_ALIASES = {"half": "float16", "float": "float32", "fp8": "fp8_e4m3"}
DIGITS = 12
FILES_AT_ONCE = 8


def model_version(settings: EngineSettings, load_options: Mapping[str, object]) -> str:
    """Return the version. This blocks. Call it with the back end's `load_options` once it has started."""
    if settings.model_version:
        return settings.model_version
    options = dict(load_options)
    if settings.engine in ("vllm", "transformers"):
        if settings.mm_processor_kwargs:
            options["mm_processor_kwargs"] = settings.mm_processor_kwargs
        log.info("The version covers the weights, config.json and these options: %s.", _as_text(options))
        folder = ModelSource.of_model(settings).fetch(["config.json"])
        config = read_json(folder / "config.json")
        options["config"] = {key: value for key, value in config.items() if key not in _IGNORED_CONFIG}
        # vLLM streams the weights from object storage, and leaves no file.
        if files := _weight_files(folder):
            log.info("Naming the weights by their hash. --model-version would spare that.")
            return _digest(files, options)
    source = ask_upstream(settings).root if settings.engine == "upstream" else settings.model
    name = f"{source}@{settings.revision}" if settings.revision else source
    return f"{name}#{_digest([], options)}" if options else name


def adapter_versions(settings: EngineSettings, base_version: str) -> dict[str, str]:
    """Return each adapter's version by its name. This blocks."""
    if settings.engine == "upstream":
        digests = {
            name: _digest([], {"path": path}) for name, path in ask_upstream(settings).adapters.items()
        }
    else:
        digests = {
            adapter.name: _digest([adapter.folder / file for file in ADAPTER_FILES], {})
            for adapter in find_adapters(settings)
        }
    return {name: f"{base_version}+{digest}" for name, digest in digests.items()}


def dtype_name(dtype: object) -> str:
    """Return one name for a dtype that torch and vLLM spell in several ways."""
    name = str(dtype).removeprefix("torch.")
    return _DTYPE_ALIASES.get(name, name)


def shard_names(folder: Path, weights: str) -> list[str]:
    return sorted(set(read_json(folder / f"{weights}.index.json").get("weight_map", {}).values()))


def _weight_files(folder: Path) -> list[Path]:
    """Return one set of weights, whichever other formats this machine happens to have beside it."""
    for name in WEIGHTS:
        if (folder / name).exists():
            return [folder / name]
        shards = [folder / shard for shard in shard_names(folder, name)]
        if shards and all(shard.exists() for shard in shards):
            return sorted(shards)
    return next(filter(None, (sorted(folder.glob(pattern)) for pattern in _OTHER_WEIGHTS)), [])


def _digest(files: list[Path], options: Mapping[str, object]) -> str:
    with ThreadPoolExecutor(FILES_AT_ONCE) as threads:
        text = "".join(threads.map(_sha256, files)) + (_as_text(options) if options else "")
    return hashlib.sha256(text.encode()).hexdigest()[:DIGITS]


def _as_text(options: Mapping[str, object]) -> str:
    return json.dumps(options, sort_keys=True, default=repr)


def _sha256(file: Path) -> str:
    # Hugging Face's cache already names a large file by this hash.
    if _SHA256.fullmatch(stored_as := file.resolve().name):
        return stored_as
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
