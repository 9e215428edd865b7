"""Builds vLLM's configuration from Tailrace's settings, as `vllm serve` builds it from the same flags."""

import json
import os
from collections.abc import Sequence
from typing import Any, NoReturn

from tailrace_agents.model_files.adapters import Adapter
from tailrace_runtime.errors import UserError
from tailrace_runtime.settings import EngineSettings

# Options that both have. Tailrace reads them, and passes them on.
_SHARED = (
    "model",
    "runner",
    "revision",
    "tokenizer",
    "tokenizer_revision",
    "tokenizer_mode",
    "download_dir",
    "dtype",
    "max_model_len",
    "max_num_seqs",
    "max_logprobs",
    "generation_config",
)
# vLLM makes room for ranks that are powers of two, from this one on.
_SMALLEST_LORA_RANK = 8


def engine_config(
    settings: EngineSettings, adapters: Sequence[Adapter] = (), kv_endpoint: str | None = None
) -> tuple[Any, Any]:
    """vLLM's `AsyncEngineArgs`, and the `VllmConfig` that they make."""
    from vllm.config import KVEventsConfig
    from vllm.usage.usage_lib import UsageContext

    arguments = engine_arguments(settings)
    # Under `auto`, one odd grammar can tie the engine to a library that takes no structural tags.
    if arguments.structured_outputs_config.backend == "auto":
        arguments.structured_outputs_config.backend = "xgrammar"
    # A user's own subscribers keep the events, and several ranks could not share the one socket.
    if kv_endpoint and arguments.kv_events_config is None and arguments.data_parallel_size == 1:
        arguments.kv_events_config = KVEventsConfig(enable_kv_cache_events=True, endpoint=kv_endpoint)
    if adapters:
        arguments.enable_lora = True
        if (rank := max(adapter.rank for adapter in adapters)) > arguments.max_lora_rank:
            arguments.max_lora_rank = max(1 << (rank - 1).bit_length(), _SMALLEST_LORA_RANK)
        # With room for all, vLLM never reads one again, from a folder that may be gone by then.
        arguments.max_cpu_loras = max(arguments.max_cpu_loras or 0, arguments.max_loras, len(adapters))
    # Only a server gets the batch sizes that suit its GPU.
    return arguments, arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)


def engine_arguments(settings: EngineSettings) -> Any:
    """Read by vLLM's own parser."""
    from vllm import AsyncEngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    def refuse(message: str) -> NoReturn:
        raise UserError(f"Bad option for vLLM: {message.rstrip('.')}.")

    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser(prog="tailrace engine", add_help=False))
    parser.error = refuse
    words = [word for word in settings.engine_args if not _negates_plain_switch(word, parser)]
    return AsyncEngineArgs.from_cli_args(parser.parse_args([*_shared_words(settings), *words]))


def _negates_plain_switch(word: str, parser: Any) -> bool:
    """A config file's `false` becomes `--no-FLAG`, which some switches that are off anyway lack."""
    if not word.startswith("--no-"):
        return False
    _, unknown = parser.parse_known_args([word])
    return bool(unknown) and parser.get_default(word.removeprefix("--no-").replace("-", "_")) is False


def _shared_words(settings: EngineSettings) -> list[str]:
    words = ["--trust-remote-code"] if settings.trust_remote_code else []
    for name in _SHARED:
        if (value := getattr(settings, name)) is not None:
            words.append(f"--{name.replace('_', '-')}={os.path.expanduser(str(value))}")
    for name in ("override_generation_config", "mm_processor_kwargs"):
        if value := getattr(settings, name):
            words += [f"--{name.replace('_', '-')}", json.dumps(value)]
    if settings.hf_token:
        words += ["--hf-token", settings.hf_token.get_secret_value()]
    return words
