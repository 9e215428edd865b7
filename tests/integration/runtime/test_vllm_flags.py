"""A command line that was written for `vllm serve`."""

import argparse
import shlex

import pytest

from tailrace.options.parsing import add_options, as_environment, read_options
from tailrace.options.vllm_flags import translate
from tailrace_runtime.errors import UserError
from tailrace_runtime.service.settings import EngineSettings, GatewaySettings
from tests.harness import run

CONFIG = """# A comment

model: Qwen/Qwen3-8B
served_model_name: [a, b]
max-model-len: 32K
port: 8001
trust-remote-code: false
enable-auto-tool-choice: true
tensor-parallel-size: 2
override-generation-config:
  temperature: 0.5
"""


def read(line, model=EngineSettings, **environ):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    add_options(parser, EngineSettings, GatewaySettings)
    words = translate(shlex.split(line), [EngineSettings, GatewaySettings], environ)
    args, args.unknown = parser.parse_known_args(words)
    return read_options(model, args, environ)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_sets_our_options_and_a_flag_beats_it(tmp_path, encoding):
    path = tmp_path / "serve.yaml"
    path.write_text(CONFIG, encoding=encoding, newline="\r\n")
    settings = read(f"--served-model-name c --config {path}")
    assert (settings.model, settings.served_model_name, settings.max_model_len) == (
        "Qwen/Qwen3-8B",
        ["c"],
        32768,
    )
    assert settings.override_generation_config == {"temperature": 0.5}
    assert settings.engine_args == ["--tensor-parallel-size=2"]
    assert read(f"--config={path}", GatewaySettings).port == 8001
    assert read("other", TAILRACE_ENGINE_ARGS=f"--config {path}").model == "other"


@pytest.fixture
def from_file(tmp_path):
    def read_file(content):
        (tmp_path / "serve.yaml").write_text(content)
        return read(f"--config {tmp_path}/serve.yaml")

    return read_file


@pytest.mark.parametrize(
    "text",
    ["1.10", "0123456", "0x1F", "1_000", "+1", "12:30", "1.5e+3", "2026-01-02T03:04:05Z", "2026-13-01"],
)
def test_a_value_in_a_config_file_stays_as_it_is_written(from_file, text):
    settings = from_file(f"model-version: {text}\nserved-model-name:\n- {text}\ncode-revision: {text}")
    assert (settings.model_version, settings.served_model_name) == (text, [text])
    assert settings.engine_args == [f"--code-revision={text}"]


def test_yes_and_no_are_text_unless_the_option_is_a_switch(from_file):
    settings = from_file(
        """
        revision: no
        model-version: true
        served-model-name: [on, false, null]
        tokenizer: ~
        hf-token: true
        trust-remote-code: yes
        enforce-eager: off
        max-model-len: 32_768
        """
    )
    assert (settings.revision, settings.model_version) == ("no", "true")
    assert settings.served_model_name == ["on", "false", "null"]
    assert (settings.tokenizer, settings.hf_token, settings.trust_remote_code) == (None, None, True)
    assert (settings.engine_args, settings.max_model_len) == (["--no-enforce-eager"], 32768)


def test_nested_values_become_json_without_changing_text(from_file):
    settings = from_file(
        """
        override-generation-config: &sampling {temperature: 0.70, min_p: 1e-5, top_p: .5, top_k: 1_000}
        default-chat-template-kwargs:
          <<: *sampling
          texts: [0123, 12:30, 2026-01-02, "1", "no"]
          on: [true, False, null]
          version: 1.10
          revision: 1234e56
        lora-modules:
          - {name: 2.50, path: /adapters/a}
        """
    )
    sampling = {"temperature": 0.7, "min_p": 0.00001, "top_p": 0.5, "top_k": 1000}
    assert settings.override_generation_config == sampling
    assert settings.default_chat_template_kwargs == sampling | {
        "texts": ["0123", "12:30", "2026-01-02", "1", "no"],
        "on": [True, False, None],
        "version": "1.10",
        "revision": "1234e56",
    }
    assert settings.lora_modules == ['{"name": "2.50", "path": "/adapters/a"}']


def test_keys_in_a_config_file_are_spelled_as_flags_are(from_file):
    settings = from_file(
        """
        --max_model_len: 8
        served-model-name: [a]
        served_model_name: [b]
        default_chat_template_kwargs.enable_thinking: false
        mm-processor-kwargs.size.longest_edge: 512
        """
    )
    assert (settings.max_model_len, settings.served_model_name) == (8, ["b"])
    assert settings.default_chat_template_kwargs == {"enable_thinking": False}
    assert settings.mm_processor_kwargs == {"size": {"longest_edge": 512}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a: [", "is not YAML"),
        ("- a", "one option a line"),
        (None, "serve.yaml"),
        ("hf-overrides:\n  language: no", 'line 2: `no` is ambiguous. Write false, or "no"'),
        ("hf-overrides: &a [*a]", "contains itself"),
        ("api-key: [!ENV KEY]", "line 1: the tag !ENV is not supported"),
        ("[a]: b", "line 1: a key must be text"),
    ],
)
def test_a_bad_config_file(tmp_path, content, message):
    if content:
        (tmp_path / "serve.yaml").write_text(content)
    with pytest.raises(UserError, match=message):
        read(f"--config {tmp_path}/serve.yaml")


def test_vllms_spellings_reach_our_settings():
    line = """org/model --served_model_name a --reasoning_parser=qwen3 -tp 2 --hf_token secret
        --default-chat-template-kwargs.enable_thinking false --enable-auto-tool-choice
        --uvicorn-log-level info --speculative_config.num_speculative_tokens 3"""
    settings = read(line, TAILRACE_ENGINE_ARGS="--tokenizer_mode mistral")
    assert (settings.model, settings.served_model_name, settings.reasoning_parser) == (
        "org/model",
        ["a"],
        "qwen3",
    )
    assert (settings.tokenizer_mode, settings.hf_token.get_secret_value()) == ("mistral", "secret")
    assert settings.default_chat_template_kwargs == {"enable_thinking": False}
    assert settings.engine_args == ["-tp", "2", "--speculative-config.num_speculative_tokens", "3"]
    assert read("", **as_environment(settings)) == settings
    assert read("""--allowed-origins '["*"]' """, GatewaySettings).allowed_origins == ["*"]


@pytest.mark.parametrize(
    ("text", "length"), [("32k", 32000), ("32K", 32768), ("25.6k", 25600), ("auto", -1), ("-1", -1), ("8", 8)]
)
def test_context_lengths(text, length):
    assert read(f"--max-model-len {text}").max_model_len == length


@pytest.mark.parametrize(
    "line",
    [
        "--max-model-len 1",
        "--max-model-len long",
        "--default-chat-template-kwargs {",
        "--override-generation-config []",
    ],
)
def test_a_bad_value_names_its_flag(line):
    with pytest.raises(UserError, match=line.split()[0]):
        read(line)


@pytest.mark.parametrize(("flag", "advice"), [("--ssl_keyfile=k", "proxy"), ("--port=1", "tailrace gateway")])
def test_a_refusal_says_what_to_do_instead(flag, advice):
    result = run("engine", flag)
    assert result.returncode == 2
    assert advice in result.stderr and len(result.stderr.splitlines()) == 1
