"""Names the weights that an engine runs, so that a stream never moves to other ones."""

import hashlib
import logging
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tailrace_agents.model_files.adapters import ADAPTER_FILES, find_adapters
from tailrace_agents.model_files.folders import ModelSource, read_json
from tailrace_agents.model_files.upstream import ask_upstream
from tailrace_runtime.settings import EngineSettings

log = logging.getLogger(__name__)

# In the order in which back ends prefer them.
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_OTHER_WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.gguf")
_SHA256 = re.compile(r"[0-9a-f]{64}")
DIGITS = 12
FILES_AT_ONCE = 8


def model_version(settings: EngineSettings) -> str:
    """Blocks. Call it once the back end has loaded the model, so that the weights are on this machine."""
    if settings.model_version:
        return settings.model_version
    if settings.engine in ("vllm", "transformers"):
        folder = ModelSource.of_model(settings).fetch(["config.json"])
        # vLLM streams the weights from object storage, and leaves no file.
        if files := _weight_files(folder):
            log.info("Naming the weights by their hash. --model-version would spare that.")
            return _digest(files)
    source = ask_upstream(settings).root if settings.engine == "upstream" else settings.model
    return f"{source}@{settings.revision}" if settings.revision else source


def adapter_versions(settings: EngineSettings, base_version: str) -> dict[str, str]:
    """Blocks."""
    return {
        adapter.name: f"{base_version}+{_digest([adapter.folder / file for file in ADAPTER_FILES])}"
        for adapter in find_adapters(settings)
    }


def _weight_files(folder: Path) -> list[Path]:
    """One set, whichever other formats this machine happens to have beside it."""
    for name in _WEIGHTS:
        if (folder / name).exists():
            return [folder / name]
        shards = [
            folder / shard
            for shard in read_json(folder / f"{name}.index.json").get("weight_map", {}).values()
        ]
        if shards and all(shard.exists() for shard in set(shards)):
            return sorted(set(shards))
    return next(filter(None, (sorted(folder.glob(pattern)) for pattern in _OTHER_WEIGHTS)), [])


def _digest(files: list[Path]) -> str:
    with ThreadPoolExecutor(FILES_AT_ONCE) as threads:
        return hashlib.sha256("".join(threads.map(_sha256, files)).encode()).hexdigest()[:DIGITS]


def _sha256(file: Path) -> str:
    # Hugging Face's cache names a large file by this very hash.
    if _SHA256.fullmatch(stored_as := file.resolve().name):
        return stored_as
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
