"""A command line that was written for `vllm serve`."""

import argparse
import shlex

import pytest

from tailrace.options import add_options, as_environment, read_options
from tailrace.vllm_flags import translate
from tailrace_runtime.errors import UserError
from tailrace_runtime.settings import EngineSettings, GatewaySettings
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


@pytest.mark.parametrize(
    ("content", "message"), [("a: [", "is not YAML"), ("- a", "one option a line"), (None, "serve.yaml")]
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
