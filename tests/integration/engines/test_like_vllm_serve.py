"""Tailrace beside vLLM's own code. These tests notice what a new release of vLLM adds or changes."""

import argparse
import dataclasses
import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tailrace.options.parsing import add_options, read_options
from tailrace.options.vllm_flags import translate
from tailrace.options.vllm_server_options import HARMLESS, why_refused
from tailrace_agents.backends import vllm_jobs
from tailrace_agents.backends.vllm_scheduler import GENERATED_KEY
from tailrace_agents.model_files import load_card
from tailrace_agents.model_files.adapters import Adapter
from tailrace_runtime.service.settings import EngineSettings, GatewaySettings
from tailrace_schemas.api import chat, completions, generation, messages, responses
from tests.harness.models import SMALL_MODEL
from tests.harness.programs import needs
from tests.integration.engines import cpu_vllm

needs("vllm")
pytestmark = pytest.mark.timeout(cpu_vllm.START_SECONDS)

# Accepted, and without effect on what the model says.
HARMLESS_FIELDS = {
    # For video, processed images and experts' routing, which are refused or not reported.
    *(
        "media_io_kwargs",
        "mm_payload",
        "return_mm_kwargs",
        "routed_experts_prompt_start",
    ),
    # Tailrace never puts spaces between special tokens. Nor does vLLM, with a tokenizer.json.
    "spaces_between_special_tokens",
    # How the answer is cut into chunks, billed or cached.
    *("stream_interval", "service_tier", "prompt_cache_options", "prompt_cache_retention"),
}
OURS = {
    "chat": chat.ChatRequest,
    "completions": completions.CompletionRequest,
    "responses": responses.ResponseRequest,
    "messages": messages.MessagesRequest,
    "stream_options": generation.StreamOptions,
    "structured_outputs": generation.StructuredOutputs,
}
FLAGS = [
    *("--max_model_len", "1K", "--max-logprobs", "50", "--tokenizer-mode", "hf", "--seed", "3"),
    *(
        "--override-generation-config.max_new_tokens",
        "77",
        "--override-generation-config.skip_special_tokens",
        "false",
    ),
]
# The flags in a row give one version, and each row gives another.
SAME_VERSION = [
    ["", "--dtype bfloat16 --kv-cache-dtype bfloat16 --max-num-seqs 3 --enable-lora"],
    ["--dtype half", "--dtype float16"],
    ["--kv-cache-dtype fp8", "--kv-cache-dtype fp8_e4m3"],
    ["--quantization fp8"],
    ["--hf-overrides.rms_norm_eps 0.1"],
    ["--enable-lora --lora-dtype float16"],
    ["--load-format dummy"],
]
# These keys of `extra_args` affect only their own request, and are checked before the engine core uses them.
HARMLESS_ENGINE_OPTIONS = {
    *("ngram_size", "window_size", "whitelist_token_ids"),
    *("diffusion_max_steps", "diffusion_read_only", "diffusion_constrained"),
    "session_id",
}


def settings_from(words):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    add_options(parser, EngineSettings)
    args, args.unknown = parser.parse_known_args(translate(words, [EngineSettings], {}))
    return read_options(EngineSettings, args, {})


def flat(value, path=""):
    if not dataclasses.is_dataclass(value):
        return {path: repr(value)}
    fields = dataclasses.fields(value)
    return {
        key: text
        for one in fields
        for key, text in flat(getattr(value, one.name, None), f"{path}.{one.name}").items()
    }


def look_at_vllm(config_file):
    """In a process of its own, since vLLM picks its platform when it is imported."""
    from vllm import AsyncEngineArgs, envs
    from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.entrypoints.generate.base.protocol import StreamOptions
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest
    from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
    from vllm.sampling_params import StructuredOutputsParams
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.argparse_utils import FlexibleArgumentParser
    from vllm.v1.worker.gpu.sample import logit_bias

    from tailrace_agents.backends.vllm_config import engine_config, load_options

    def options_with(flags):
        given = settings_from(["--model", SMALL_MODEL, *flags.split()])
        return json.dumps(load_options(*engine_config(given)), default=repr)

    def max_loras(count, *flags):
        adapters = [Adapter(str(number), Path(), 8) for number in range(count)]
        return engine_config(settings_from(["--model", SMALL_MODEL, *flags]), adapters)[
            1
        ].lora_config.max_loras

    parser = FlexibleArgumentParser()
    serve = ServeSubcommand().subparser_init(parser.add_subparsers())
    words = ["--config", config_file, *FLAGS]
    arguments = AsyncEngineArgs.from_cli_args(parser.parse_args(["serve", *words]))
    theirs = arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)
    engine_flags = {action.dest for action in AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())._actions}
    return {
        "theirs": flat(theirs),
        "ours": flat(engine_config(settings_from(words))[1]),
        "load_options": [[options_with(flags) for flags in group] for group in SAME_VERSION],
        "max_loras": [max_loras(1), max_loras(3), max_loras(20), max_loras(3, "--max_loras", "1")],
        "own_scheduler": engine_config(settings_from([*words, "--scheduler-cls", "my.Own"]))[
            1
        ].scheduler_config.scheduler_cls,
        "defaults": theirs.model_config.get_diff_sampling_param(),
        "server_flags": sorted({action.dest for action in serve._actions} - engine_flags),
        "limits": [
            logit_bias.MAX_NUM_ALLOWED_TOKEN_IDS,
            logit_bias.MAX_NUM_LOGIT_BIAS_TOKENS,
            logit_bias.MAX_NUM_STOP_TOKEN_IDS,
            envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS,
        ],
        "fields": {
            "chat": list(ChatCompletionRequest.model_fields),
            "completions": list(CompletionRequest.model_fields),
            "responses": list(ResponsesRequest.model_fields),
            "messages": list(AnthropicMessagesRequest.model_fields),
            "stream_options": list(StreamOptions.model_fields),
            "structured_outputs": [
                one.name for one in dataclasses.fields(StructuredOutputsParams) if one.init
            ],
        },
    }


@pytest.fixture(scope="module")
def vllm(tmp_path_factory, pytestconfig):
    folder = tmp_path_factory.mktemp("serve")
    config = folder / "serve.yaml"
    switches = "enable-prefix-caching: false\ndisable-log-stats: false\nenable-auto-tool-choice: true"
    config.write_text(f"model: {SMALL_MODEL}\ndtype: float32\ntool-call-parser: hermes\n{switches}\n")
    command = [
        sys.executable,
        "-m",
        "tests.integration.engines.test_like_vllm_serve",
        config,
        folder / "seen.json",
    ]
    result = subprocess.run(
        command,
        cwd=pytestconfig.rootpath,
        env=os.environ | cpu_vllm.ENVIRONMENT,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-4000:]
    return json.loads((folder / "seen.json").read_text()) | {"words": ["--config", str(config), *FLAGS]}


def test_the_same_flags_give_the_same_engine(vllm):
    ours, theirs = vllm["ours"], vllm["theirs"]
    differing = {key for key in theirs if ours[key] != theirs[key]}
    # The first is made anew for each engine, and the others are Tailrace's choices.
    expected = {".instance_id", ".structured_outputs_config.backend", ".scheduler_config.scheduler_cls"}
    # `vllm serve` overlooks the file's `false`.
    assert ours[".cache_config.enable_prefix_caching"] == "False"
    assert differing - {".cache_config.enable_prefix_caching"} == expected
    assert len(theirs) > 300 and theirs[".model_config.model"] == repr(SMALL_MODEL)


def test_a_users_own_scheduler_stays(vllm):
    assert vllm["own_scheduler"] == "my.Own"


def test_the_card_has_vllms_defaults(vllm):
    card = load_card(settings_from(vllm["words"]))
    assert card.sampling_defaults == vllm["defaults"] == {"max_tokens": 77, "skip_special_tokens": False}
    assert (card.max_tokens_ceiling, card.max_model_len, card.max_logprobs) == (77, 1024, 50)


@pytest.mark.parametrize("name", OURS)
def test_every_field_is_honoured_refused_or_harmless(vllm, name):
    model = OURS[name]
    known = {field.alias or key for key, field in model.model_fields.items()} | set(
        getattr(model, "refused", ())
    )
    assert vllm["fields"][name]
    assert set(vllm["fields"][name]) - known - HARMLESS_FIELDS == set()


def test_every_flag_of_the_server_is_honoured_explained_or_harmless(vllm):
    ours = {*EngineSettings.model_fields, *GatewaySettings.model_fields, "config", "model_tag"}
    others = [name.replace("_", "-") for name in vllm["server_flags"] if name not in ours]
    assert len(others) > 20
    assert [name for name in others if name not in HARMLESS and not why_refused(name)] == []


def test_options_that_change_the_answers_change_the_version(vllm):
    rows = vllm["load_options"]
    assert [len(set(row)) for row in rows] == [1] * len(SAME_VERSION)
    assert len({row[0] for row in rows}) == len(SAME_VERSION)
    # The transformers engine has the same options, so streams can move between the two.
    assert json.loads(rows[0][0]) == {"dtype": "bfloat16"}


def test_max_loras_is_the_number_of_adapters_up_to_a_cap_unless_it_is_given(vllm):
    assert vllm["max_loras"] == [1, 3, 8, 1]


def test_every_engine_option_that_vllm_reads_is_refused_or_harmless():
    read = re.compile(r'\b(?:extra|extra_args|vllm_xargs)\.get\(\s*"(\w+)"')
    sources = (
        file.read_text() for file in Path(importlib.util.find_spec("vllm").origin).parent.rglob("*.py")
    )
    keys = {key for text in sources if re.search("extra_args|vllm_xargs", text) for key in read.findall(text)}
    assert keys | {GENERATED_KEY} == {*vllm_jobs.REFUSED_ENGINE_OPTIONS, *HARMLESS_ENGINE_OPTIONS}


def test_the_limits_of_the_gpu_sampler(vllm):
    assert vllm["limits"] == [
        vllm_jobs.MAX_ALLOWED_TOKEN_IDS,
        vllm_jobs.MAX_LOGIT_BIASES,
        vllm_jobs.MAX_STOP_TOKEN_IDS,
        vllm_jobs.MAX_BAD_WORD_TOKENS,
    ]


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(look_at_vllm(sys.argv[1])))
