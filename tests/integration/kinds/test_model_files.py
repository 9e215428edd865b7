"""What an engine makes of the files of pooling models and adapters."""

import json

import pytest

from tailrace_agents.model_files.adapters import check_shapes, find_adapters
from tailrace_agents.model_files.pooling import read_pooler
from tailrace_runtime.errors import UserError
from tailrace_runtime.service.settings import EngineSettings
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
    with pytest.raises(UserError, match="2 classes"):
        read_pooler(tmp_path, config, EngineSettings())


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
