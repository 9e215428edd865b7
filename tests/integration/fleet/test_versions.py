import json

from tailrace_agents.model_files.versions import adapter_versions, model_version
from tailrace_runtime.service.settings import EngineSettings
from tests.integration.kinds.samples import make_adapter


def version(folder, files, load_options=None, **options):
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_text(content)
    return model_version(
        EngineSettings(model=str(folder), **{"engine": "vllm", **options}), load_options or {}
    )


def test_the_weights_decide_and_not_their_place(tmp_path):
    first = version(tmp_path / "a", {"model.safetensors": "one"})
    assert version(tmp_path / "b", {"model.safetensors": "one", "pytorch_model.bin": "x"}) == first
    assert version(tmp_path / "c", {"model.safetensors": "one"}, engine="transformers") == first
    assert version(tmp_path / "d", {"model.safetensors": "two"}) != first
    assert version(tmp_path / "e", {"model.safetensors": "two"}, model_version="v2") == "v2"
    assert version(tmp_path / "f", {}, engine="script", revision="v3") == f"{tmp_path / 'f'}@v3"


def test_the_config_and_the_options_count_as_the_weights_do(tmp_path):
    def of(name, config, dtype="bfloat16", **options):
        files = {"model.safetensors": "one", "config.json": json.dumps(config)}
        return version(tmp_path / name, files, {"dtype": dtype}, **options)

    first = of("a", {"rope_theta": 1, "dtype": "bfloat16"})
    assert of("b", {"transformers_version": "5.0", "torch_dtype": "float32", "rope_theta": 1}) == first
    others = [
        of("c", {"rope_theta": 2}),
        of("d", {"rope_theta": 1}, "float16"),
        of("e", {"rope_theta": 1}, mm_processor_kwargs={"do_image_splitting": False}),
    ]
    assert len({first, *others}) == 4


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
