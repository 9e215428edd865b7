"""What an engine makes of the files of pooling models and adapters."""

import json

import pytest

from tailrace_agents.backends.common import class_probabilities
from tailrace_agents.model_files.adapters import check_shapes, find_adapters
from tailrace_agents.model_files.card import load_card
from tailrace_agents.model_files.pooling import read_pooler
from tailrace_runtime.errors import UserError
from tailrace_runtime.service.settings import EngineSettings
from tailrace_schemas.records.job import Pooling
from tests.harness.programs import needs
from tests.integration.kinds.samples import make_adapter

needs("safetensors")


def test_a_sentence_transformer_has_its_own_pooling_and_size(tmp_path):
    steps = {
        "Pooling": {"pooling_mode_lasttoken": True, "pooling_mode_cls_token": False},
        "Dense": {"out_features": 7},
    }
    for kind, config in steps.items():
        (tmp_path / kind).mkdir()
        (tmp_path / kind / "config.json").write_text(json.dumps(config))
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": kind} for kind in steps]
    (tmp_path / "modules.json").write_bytes(b"\xef\xbb\xbf" + json.dumps(modules).encode())
    config = {"architectures": ["Qwen3ForCausalLM"], "hidden_size": 32, "is_matryoshka": True}
    pooler = read_pooler(tmp_path, config, EngineSettings())
    assert (pooler.task, pooler.method, pooler.size, pooler.activates, pooler.dimensions) == (
        "embed",
        "last",
        7,
        False,
        [],
    )
    assert read_pooler(tmp_path, config, EngineSettings(runner="generate")) is None


def test_only_a_classifier_with_one_label_is_a_cross_encoder(tmp_path):
    config = {"architectures": ["BertForSequenceClassification"]}
    assert read_pooler(tmp_path, config | {"id2label": {"0": "x"}}, EngineSettings()).activates
    scorer = read_pooler(tmp_path, config | {"num_labels": 1}, EngineSettings())
    # The card's hash covers these fields.
    assert scorer.model_dump(exclude_defaults=True) == {"task": "score", "size": 1, "activates": True}
    unnamed = read_pooler(tmp_path, config, EngineSettings())
    assert (unnamed.task, unnamed.labels) == ("classify", ["LABEL_0", "LABEL_1"])


def classifier(folder, labels, harmless=(), **config):
    config |= {"architectures": ["BertForSequenceClassification"], "id2label": dict(enumerate(labels))}
    return read_pooler(folder, config, EngineSettings(harmless_labels=list(harmless)))


def test_harmless_labels_are_guessed_unless_they_are_named(tmp_path, script_model):
    harmless = ["SAFE", "Non-Toxic", "not_toxic", "nothate", "LABEL_0"]
    labels = [*harmless, "unsafe", "not_safe", "nsfw", "toxic", "LABEL_1"]
    assert classifier(tmp_path, labels).harmless_labels == harmless
    assert classifier(tmp_path, labels, ["label_1"]).harmless_labels == ["LABEL_1"]
    assert classifier(tmp_path, labels, [""]).harmless_labels == []
    with pytest.raises(UserError, match=r"names 'Fine', but the labels .* are SAFE, Non-Toxic"):
        classifier(tmp_path, labels, ["safe", "Fine"])
    with pytest.raises(UserError, match="same name"):
        classifier(tmp_path, ["a", "a"])
    with pytest.raises(UserError, match="needs a classifier"):
        load_card(EngineSettings(model=str(script_model), harmless_labels=["safe"]))


@pytest.mark.parametrize(
    ("problem", "expected"),
    [(None, [0, 0, 1]), ("multi_label_classification", [0, 0.5, 1]), ("regression", [-1000, 0, 1000])],
)
def test_a_classifiers_problem_decides_its_activation(tmp_path, problem, expected):
    pooler = classifier(tmp_path, "abc", problem_type=problem)
    assert class_probabilities([-1000, 0, 1000], pooler, Pooling()) == expected


@pytest.mark.parametrize(
    ("given", "options", "words"),
    [
        ("a={folder}/nowhere", {}, "'a' is missing"),
        ("a={folder}/..", {}, "has no adapter_config.json"),
        ("{folder}", {}, "NAME=PATH"),
        ("m={folder}", {}, "taken"),
        ("a={folder}", {"hidden_size": 64}, "hidden size of 64, not 576"),
        ('{{"name": "a", "path": "{folder}"}}', {"layers": [30]}, "no layer 30"),
    ],
)
def test_an_adapter_that_is_missing_or_does_not_fit(script_model, tmp_path, given, options, words):
    given = given.format(folder=make_adapter(tmp_path / "adapter", 1, **options))
    settings = EngineSettings(model=str(script_model), served_model_name=["m"], lora_modules=[given])
    with pytest.raises(UserError, match=words):
        check_shapes(*find_adapters(settings), settings)
