"""Tells embedders, cross-encoders and classifiers from models that generate, as vLLM's `--runner` does."""

import json
from pathlib import Path
from typing import Any

from tailrace_agents.model_files.classifier import read_classifier, read_labels
from tailrace_agents.model_files.folders import read_json
from tailrace_runtime.encoding.text import read_text
from tailrace_runtime.errors import UserError
from tailrace_runtime.service.settings import EngineSettings
from tailrace_schemas.records.model_card import Pooler

POOLING_FILES = ("modules.json", "sentence_bert_config.json", "[0-9]_*/config.json")


def read_modules(folder: Path) -> list[tuple[str, Path]]:
    """Return the modules of a sentence-transformers model, such as `Pooling`, each with its folder."""
    if not (path := folder / "modules.json").exists():
        return []
    try:
        return [(one["type"].rpartition(".")[2], folder / one["path"]) for one in json.loads(read_text(path))]
    except (ValueError, LookupError, TypeError, AttributeError):
        raise UserError(f"{path} is not a list of sentence-transformers' modules.") from None


def read_pooler(folder: Path, config: dict[str, Any], settings: EngineSettings) -> Pooler | None:
    if settings.runner == "generate":
        return None
    if any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ()):
        return _scorer(config) if len(read_labels(config)) == 1 else read_classifier(config, settings)
    modules = read_modules(folder)
    if settings.runner == "pooling" or "Pooling" in dict(modules):
        return _embedder(folder, config, modules)
    return None


def pooling_length(folder: Path, tokenizer_config: dict[str, Any], longest: int) -> int:
    """Return an encoder's usable length. Its config may count reserved or untrained positions."""
    trained = read_json(folder / "sentence_bert_config.json").get("max_seq_length")
    return int(min(trained or tokenizer_config.get("model_max_length") or longest, longest))


def _scorer(config: dict[str, Any]) -> Pooler:
    named = (config.get("sentence_transformers") or {}).get("activation_fn")
    activation = named or config.get("sbert_ce_default_activation_function") or "Sigmoid"
    is_raw = config.get("problem_type") == "regression" or activation.endswith("Identity")
    return Pooler(task="score", size=1, activates=not is_raw)


def _embedder(folder: Path, config: dict[str, Any], modules: list[tuple[str, Path]]) -> Pooler:
    is_decoder = any("CausalLM" in name or "LMHead" in name for name in config.get("architectures") or ())
    size = (
        config.get("hidden_size") or config.get("d_model") or config.get("n_embd") or config.get("dim") or 0
    )
    method = "last" if is_decoder else "cls"
    for kind, path in modules:
        options = read_json(path / "config.json")
        if kind == "Pooling":
            method = _method(options)
        elif kind == "Dense":
            size = options.get("out_features", size)
    dimensions = config.get("matryoshka_dimensions") or ([] if config.get("is_matryoshka") else None)
    return Pooler(
        task="embed",
        size=size,
        method=method,
        activates=not modules or "Normalize" in dict(modules),
        dimensions=dimensions,
        lowercases=bool(read_json(folder / "sentence_bert_config.json").get("do_lower_case")),
    )


def _method(options: dict[str, Any]) -> str:
    """Return the pooling method. Newer files name it. Older files have switches, and may set several."""
    switches = [name for name, value in options.items() if value is True and name.startswith("pooling_mode_")]
    name = str(options.get("pooling_mode") or "+".join(switches))
    short = name.replace("pooling_mode_", "").removesuffix("_tokens").removesuffix("_token")
    return "last" if short == "lasttoken" else short
