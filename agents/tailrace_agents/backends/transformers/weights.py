"""Downloads one set of weights, and none of the other formats that a repository may hold."""

import contextlib
import logging
import threading
from collections.abc import Iterator
from pathlib import Path

from tailrace_agents.model_files.folders import ModelSource
from tailrace_agents.model_files.versions import WEIGHTS, shard_names
from tailrace_runtime.errors import UserError
from tailrace_runtime.service.settings import EngineSettings

log = logging.getLogger(__name__)

_REPORT_SECONDS = 2
_BESIDE_THE_WEIGHTS = ("preprocessor_config.json", "processor_config.json", "[0-9]_Dense/model.safetensors")


def fetch_weights(settings: EngineSettings) -> Path:
    log.info("Loading %s.", settings.model)
    code = ["*.py"] if settings.trust_remote_code else []
    source = ModelSource.of_model(settings)
    with _showing_progress(source):
        for name in WEIGHTS:
            folder = source.fetch(["config.json", *_BESIDE_THE_WEIGHTS, name, f"{name}.index.json", *code])
            if (folder / name).exists():
                return folder
            if shards := shard_names(folder, name):
                return source.fetch(shards)
    raise UserError(f"{settings.model} has no weights that transformers reads, such as model.safetensors.")


@contextlib.contextmanager
def _showing_progress(source: ModelSource) -> Iterator[None]:
    """Log download progress. The hub's own bar counts bytes only on a terminal, which engines seldom have."""
    from huggingface_hub.constants import HF_HUB_CACHE

    model = source.name
    blobs = Path(source.cache_dir or HF_HUB_CACHE, f"models--{model.replace('/', '--')}", "blobs")
    done = threading.Event()

    def report() -> None:
        while not done.wait(_REPORT_SECONDS):
            with contextlib.suppress(OSError):  # A file is renamed when it is complete.
                if any(blobs.glob("*.incomplete")):
                    size = sum(file.stat().st_size for file in blobs.iterdir())
                    log.info("Downloading %s: %d MB so far.", model, size // 1_000_000)

    threading.Thread(target=report, name="download", daemon=True).start()
    try:
        yield
    finally:
        done.set()
