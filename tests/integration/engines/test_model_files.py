"""Reading a model's card, and choosing its back end."""

import json
import logging
import random
import re
import shutil
import socket
import subprocess
import sys

import pytest
from tokenizers import Tokenizer, models, normalizers, processors, trainers

from tailrace_agents import backends
from tailrace_agents.backends import choose_backend
from tailrace_agents.model_files import load_card
from tailrace_gateway.api.common.sampling import sampling_for
from tailrace_runtime.errors import UserError
from tailrace_runtime.service.extras import install_command
from tailrace_runtime.service.settings import EngineSettings
from tailrace_schemas.api.generation import Generation
from tests.harness.models import SMALL_MODEL
from tests.harness.processes import environment, run
from tests.harness.programs import needs

PLAIN = "{% for m in messages %}{{ m.content }}\n{% endfor %}"


@pytest.fixture
def folder(tmp_path):
    """A tiny model in the SentencePiece style, as Llama 2 has it."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    trainer = trainers.BpeTrainer(vocab_size=60, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False)
    tokenizer.train_from_iterator(["the mill by the river turns 12 times"] * 3, trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.enable_truncation(4)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    write(tmp_path, config={"model_type": "llama", "vocab_size": 64, "max_position_embeddings": 512})
    write(
        tmp_path,
        tokenizer_config={"eos_token": {"content": "</s>", "__type": "AddedToken"}, "bos_token": "<s>"},
    )
    return tmp_path


def write(folder, **files):
    for name, update in files.items():
        path = folder / f"{name}.json"
        path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | update))


def card(model, **options):
    return load_card(EngineSettings(model=str(model), **options))


def test_a_hub_model_also_offline_and_without_heavy_imports():
    online = card(SMALL_MODEL)
    assert (online.eos_token_ids, online.vocab_size, online.max_model_len) == ([2], 49152, 8192)
    assert (online.tool_parser, online.reasoning_parser) == ("hermes", None)
    assert online.special_tokens["eos_token"] == "<|im_end|>"
    program = f"""
import sys
from tailrace_agents.backends import choose_backend
from tailrace_agents.model_files import load_card
from tailrace_runtime.service.settings import EngineSettings
settings = EngineSettings(model={SMALL_MODEL!r}, engine="script")
choose_backend(settings)
print(load_card(settings).content_hash(), [name for name in ("torch", "transformers") if name in sys.modules])
"""
    offline = subprocess.check_output(
        [sys.executable, "-c", program], env=environment({"HF_HUB_OFFLINE": 1}), text=True
    )
    assert offline.strip() == f"{online.content_hash()} []"


def test_a_weightless_folder_and_the_choice_of_parsers(script_model, caplog):
    with caplog.at_level(logging.INFO, "tailrace_agents"):
        found = card(script_model)
    assert (found.tool_parser, found.reasoning_parser, found.vocab_size) == ("hermes", "qwen3", 49156)
    assert "Tool parser: hermes (from the chat template). Reasoning parser: qwen3" in caplog.text
    given = card(script_model, tool_call_parser="qwen3_xml", reasoning_parser="none")
    assert (given.tool_parser, given.reasoning_parser) == ("qwen3_coder", None)
    assert card(script_model, tool_call_parser="none").tool_parser is None


@pytest.mark.parametrize(
    ("template", "tools"),
    [
        ("deepseek_v4", "deepseek_v4"),
        ("glm45", "glm45"),
        ("glm47", "glm47"),
        ("harmony", "openai"),
        ("hy_v3", "hy_v3"),
    ],
)
def test_real_templates(folder, shared, template, tools):
    assert card(folder, chat_template=str(shared / "templates" / f"{template}.jinja")).tool_parser == tools


def same_as_transformers(model):
    needs("transformers")
    from transformers import AutoTokenizer

    ours, theirs = Tokenizer.from_str(card(model).tokenizer_json), AutoTokenizer.from_pretrained(model)
    pieces = [
        "the",
        " mill",
        " ",
        "   ",
        "\n",
        "12",
        "½",
        "é",
        "<s>",
        "</s>",
        "<|im_end|>",
        "<extra>",
        "<pad>",
    ]
    seeded = random.Random(0)
    for _ in range(300):
        text = "".join(seeded.choices(pieces, k=8))
        for special in (True, False):
            assert ours.encode(text, add_special_tokens=special).ids == theirs.encode(
                text, add_special_tokens=special
            ), text


def test_the_default_tokenizer_encodes_as_transformers_does():
    same_as_transformers(SMALL_MODEL)


@pytest.mark.parametrize(
    "config",
    [
        {"tokenizer_class": "PreTrainedTokenizerFast"},
        {"tokenizer_class": "LlamaTokenizer", "legacy": True},
        {"tokenizer_class": "LlamaTokenizer", "legacy": False},
        {"tokenizer_class": "LlamaTokenizerFast", "add_prefix_space": False},
    ],
    ids=str,
)
def test_sentencepiece_tokenizers_encode_as_transformers_does(folder, config):
    size = Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab_size()
    added = {str(size): {"content": "<extra>", "special": True, "rstrip": True, "normalized": False}}
    write(folder, tokenizer_config=config | {"added_tokens_decoder": added, "pad_token": "<pad>"})
    same_as_transformers(str(folder))


def test_a_model_without_tokenizer_json_is_converted(script_model, tmp_path):
    vocabulary = json.loads((script_model / "tokenizer.json").read_text())["model"]
    merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in vocabulary["merges"]]
    (tmp_path / "merges.txt").write_text("\n".join(["#version: 0.2", *merges]))
    write(tmp_path, vocab=vocabulary["vocab"])
    for name in ("config.json", "tokenizer_config.json"):
        shutil.copy(script_model / name, tmp_path)
    same_as_transformers(str(tmp_path))
    assert card(tmp_path).eos_token_ids == [2]


def test_templates_from_each_place_in_order(folder):
    assert card(folder).chat_templates == {}
    write(folder, chat_template={"chat_template": "{{ 1 }}"})
    assert card(folder).chat_templates == {"default": "{{ 1 }}"}
    named = [{"name": "default", "template": "{{ 2 }}"}, {"name": "tool_use", "template": "<TOOLCALL>"}]
    write(folder, tokenizer_config={"chat_template": named})
    assert card(folder).chat_templates == {"default": "{{ 2 }}", "tool_use": "<TOOLCALL>"}
    assert card(folder).tool_parser == "nemotron_deci"
    (folder / "chat_template.jinja").write_text("{% generation %}3{% endgeneration %}")
    assert card(folder).chat_templates == {"default": "{% generation %}3{% endgeneration %}"}
    assert card(folder, chat_template=PLAIN * 20).chat_templates == {"default": PLAIN * 20}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_file_as_windows_saves_it(folder, encoding):
    (folder / "mine.jinja").write_bytes(f"é{PLAIN}".replace("\n", "\r\n").encode(encoding))
    assert card(folder, chat_template=str(folder / "mine.jinja")).chat_templates == {"default": f"é{PLAIN}"}


def test_ends_and_sampling_defaults(folder):
    generation = {
        "eos_token_id": [5, 2],
        "temperature": 0.6,
        "top_k": -1,
        "max_new_tokens": 9,
        "do_sample": True,
    }
    write(folder, generation_config=generation, config={"eos_token_id": 7})
    assert card(folder).eos_token_ids == [2, 5, 7]
    assert card(folder).sampling_defaults == {"temperature": 0.6, "top_k": 0, "max_tokens": 9}
    assert card(folder, generation_config="vllm").sampling_defaults == {}


def test_only_the_operators_limit_is_a_ceiling(folder):
    write(folder, generation_config={"max_new_tokens": 9})
    assert card(folder).max_tokens_ceiling is None
    for options in (
        {"generation_config": str(folder)},
        {"override_generation_config": {"max_new_tokens": 9}},
    ):
        limits = (
            sampling_for(Generation(), asked, None, card(folder, **options), 1).max_tokens
            for asked in (5, 50)
        )
        assert list(limits) == [5, 9]
    with pytest.raises(UserError, match="a folder, and there is no"):
        card(folder, generation_config=str(folder / "absent"))


@pytest.mark.parametrize(
    ("config", "length"),
    [
        ({}, 512),
        ({"text_config": {"max_position_embeddings": 99}}, 99),
        ({"rope_scaling": {"type": "linear", "factor": 4.0}}, 2048),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, 512),
        ({"rope_scaling": {"type": "longrope"}, "original_max_position_embeddings": 128}, 128),
    ],
)
def test_context_length(folder, config, length):
    write(folder, config=config)
    assert card(folder).max_model_len == length
    assert card(folder, max_model_len=64).max_model_len == 64


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "/no/such/folder"}, "/no/such/folder is not a folder"),
        ({"model": "not a name"}, "Unknown model not a name"),
        ({"chat_template": "missing.jinja"}, "neither a file nor a Jinja template"),
        ({"chat_template": "\n{% if %}"}, "--chat-template has an error in line 2"),
        ({"tool_call_parser": "nope"}, "Unknown tool-call parser 'nope'"),
        ({"reasoning_parser": "nope"}, "Unknown reasoning parser 'nope'"),
        ({"max_model_len": 513, "engine": "transformers"}, "more than the model's 512"),
        ({"engine": "upstream"}, "needs --upstream-url"),
    ],
)
def test_a_mistake_gets_one_line(folder, options, message):
    with pytest.raises(UserError, match=message) as raised:
        card(**{"model": folder} | options)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("cached", "message"),
    [(False, "did not give it .*refused"), (True, "or Hugging Face is out of reach")],
)
def test_a_hub_that_is_out_of_reach_is_named_as_the_cause(folder, tmp_path_factory, cached, message):
    cache, commit = tmp_path_factory.mktemp("hub"), "0" * 40
    if cached:
        model = cache / "models--mill--wheel"
        shutil.copytree(folder, model / "snapshots" / commit, ignore=lambda *_: ["tokenizer.json"])
        (model / "refs").mkdir()
        (model / "refs" / "main").write_text(commit)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}", "HF_HUB_OFFLINE": None}
        result = run("up", "--engine", "script", "--model", "mill/wheel", "--download-dir", cache, env=hub)
    assert result.returncode == 2 and re.search(message, result.stderr), result.stderr


def test_broken_and_missing_files(folder):
    (folder / "tokenizer.json").write_text("version https://git-lfs")
    with pytest.raises(UserError, match="not a valid tokenizer"):
        card(folder)
    (folder / "tokenizer.json").unlink()
    with pytest.raises(UserError, match=r"has no tokenizer\.json"):
        card(folder)
    (folder / "config.json").write_text("{")
    with pytest.raises(UserError, match=r"config\.json is not valid JSON"):
        card(folder)


@pytest.mark.parametrize(
    ("gpu", "absent", "name"),
    [(True, "", "vllm"), (False, "", "transformers"), (True, "vllm", "transformers")],
)
def test_auto(monkeypatch, gpu, absent, name):
    monkeypatch.setattr(backends, "has_gpu", lambda: gpu)
    monkeypatch.setattr(backends, "_installed", lambda package: package != absent)
    assert choose_backend(EngineSettings())[0] == name


def test_a_missing_extra_is_named_with_a_command_that_needs_no_index(monkeypatch):
    monkeypatch.setattr(backends, "_installed", lambda package: package != "torch")
    with pytest.raises(UserError, match=r"needs torch: run `.*pip install .*/.*\[transformers\]"):
        choose_backend(EngineSettings(engine="transformers"))
    assert "--override" in install_command("vllm")


def test_options_for_another_engine_are_errors():
    with pytest.raises(UserError, match="Unknown option --tensor-parallel-size:"):
        choose_backend(EngineSettings(engine="script", engine_args=["--tensor-parallel-size=2"]))
    with pytest.raises(UserError, match="--upstream-url needs --engine upstream"):
        choose_backend(EngineSettings(engine="script", upstream_url="127.0.0.1:1"))
