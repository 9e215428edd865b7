"""Reads a sequence classifier's labels, and decides which of them are harmless."""

import re
from typing import Any

from tailrace_runtime.errors import UserError
from tailrace_runtime.service.settings import EngineSettings
from tailrace_schemas.records.model_card import Pooler

# The result is part of the card's hash, so a change here stops streams from moving between releases.
_HARMLESS = re.compile(
    "safe|ok|benign|harmless|neutral|normal|clean|sfw|positive|label0|(no|non|not)(toxic|hate|offensive|spam)"
)


def read_labels(config: dict[str, Any]) -> list[str]:
    """Return the labels in order, with transformers' names for those that have none."""
    names = {str(index): str(name) for index, name in (config.get("id2label") or {}).items()}
    count = config.get("num_labels") or len(names) or 2
    return [names.get(str(index), f"LABEL_{index}") for index in range(count)]


def read_classifier(config: dict[str, Any], settings: EngineSettings) -> Pooler:
    labels = read_labels(config)
    if len(set(labels)) < len(labels):
        raise UserError(f"Two labels of {settings.model} have the same name in its `id2label`.")
    return Pooler(
        task="classify",
        size=len(labels),
        activates=config.get("problem_type") != "regression",
        labels=labels,
        is_multi_label=config.get("problem_type") == "multi_label_classification",
        harmless_labels=_harmless(labels, settings),
    )


def _harmless(labels: list[str], settings: EngineSettings) -> list[str]:
    if not settings.harmless_labels:
        return [label for label in labels if _HARMLESS.fullmatch(re.sub(r"[-_ ]", "", label.casefold()))]
    # An empty name is how the option says that no label is harmless.
    given = {name.casefold(): name for name in settings.harmless_labels if name}
    if unknown := given.keys() - {label.casefold() for label in labels}:
        raise UserError(
            f"--harmless-labels names {given[min(unknown)]!r}, "
            f"but the labels of {settings.model} are {', '.join(labels)}."
        )
    return [label for label in labels if label.casefold() in given]
