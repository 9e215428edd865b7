import json

from tailrace_agents.model_files.versions import adapter_versions, model_version
from tailrace_runtime.settings import EngineSettings
from tests.kinds.samples import make_adapter


def version(folder, files, **options):
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_text(content)
    return model_version(EngineSettings(model=str(folder), **{"engine": "vllm", **options}))


def test_the_weights_decide_and_not_their_place(tmp_path):
    first = version(tmp_path / "a", {"model.safetensors": "one"})
    assert version(tmp_path / "b", {"model.safetensors": "one", "pytorch_model.bin": "x"}) == first
    assert version(tmp_path / "c", {"model.safetensors": "one"}, engine="transformers") == first
    assert version(tmp_path / "d", {"model.safetensors": "two"}) != first
    assert version(tmp_path / "e", {"model.safetensors": "two"}, model_version="v2") == "v2"
    assert version(tmp_path / "f", {}, engine="script", revision="v3") == f"{tmp_path / 'f'}@v3"


def test_every_shard_counts(tmp_path):
    index = {
        "model.safetensors.index.json": json.dumps(
            {"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}
        )
    }
    shards = {**index, "1.safetensors": "one", "2.safetensors": "two"}
    first = version(tmp_path / "a", shards)
    assert version(tmp_path / "b", shards | {"consolidated.safetensors": "all"}) == first
    assert version(tmp_path / "c", shards | {"2.safetensors": "too"}) != first


def test_an_adapters_weights_count(tmp_path):
    def of(name, seed):
        settings = EngineSettings(lora_modules=[f"tuned={make_adapter(tmp_path / name, seed)}"])
        return adapter_versions(settings, "base")["tuned"]

    assert of("a", 1) == of("b", 1) != of("c", 2)
