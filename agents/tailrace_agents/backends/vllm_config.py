"""Builds vLLM's configuration from Tailrace's settings, as `vllm serve` builds it from the same flags."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from tailrace_agents.backends.vllm_scheduler import SCHEDULER
from tailrace_agents.backends.vllm_split import transfer_config
from tailrace_agents.model_files.adapters import Adapter
from tailrace_agents.model_files.versions import dtype_name
from tailrace_runtime.errors import UserError
from tailrace_runtime.service.settings import EngineSettings

# Tailrace and vLLM both have these options. Tailrace reads them and passes them on.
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
# vLLM allocates for ranks that are powers of two, starting at this one.
_SMALLEST_LORA_RANK = 8
# The default of --max-loras is the number of adapters, up to this. Each slot takes memory from the KV cache.
MOST_DEFAULT_LORAS = 8
# These options of vLLM change the model's answers, and are empty unless they are given.
_CHANGE_ANSWERS = (
    "quantization_config",
    "kv_cache_dtype_skip_layers",
    "mm_encoder_attn_dtype",
    "hf_overrides",
    "hf_config_path",
    "code_revision",
    "disable_sliding_window",
    "logits_processors",
    "pooler_config",
    "lora_target_modules",
    "enable_tower_connector_lora",
)


def engine_config(
    settings: EngineSettings, adapters: Sequence[Adapter] = (), kv_endpoint: str | None = None
) -> tuple[Any, Any]:
    """Return vLLM's `AsyncEngineArgs`, and the `VllmConfig` that they make."""
    from vllm.config import KVEventsConfig
    from vllm.usage.usage_lib import UsageContext

    arguments = engine_arguments(settings, max_loras=min(len(adapters), MOST_DEFAULT_LORAS) or 1)
    # Under `auto`, one odd grammar can tie the engine to a library that takes no structural tags.
    if arguments.structured_outputs_config.backend == "auto":
        arguments.structured_outputs_config.backend = "xgrammar"
    # A user's own subscribers keep the events, and several ranks could not share the one socket.
    if kv_endpoint and arguments.kv_events_config is None and arguments.data_parallel_size == 1:
        arguments.kv_events_config = KVEventsConfig(enable_kv_cache_events=True, endpoint=kv_endpoint)
    if settings.role != "both":
        arguments.kv_transfer_config = transfer_config(settings.role, arguments.kv_transfer_config)
    if adapters:
        arguments.enable_lora = True
        if (rank := max(adapter.rank for adapter in adapters)) > arguments.max_lora_rank:
            arguments.max_lora_rank = max(1 << (rank - 1).bit_length(), _SMALLEST_LORA_RANK)
        # With room for all adapters, vLLM never reloads one from a folder that may be gone by then.
        arguments.max_cpu_loras = max(arguments.max_cpu_loras or 0, arguments.max_loras, len(adapters))
    # vLLM picks the batch sizes that suit the GPU only in a server's usage context.
    config = arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)
    # A user's own scheduler stays, and so does the one that vLLM picks for a diffusion model.
    config.scheduler_config.scheduler_cls = config.scheduler_config.scheduler_cls or SCHEDULER
    return arguments, config


def load_options(arguments: Any, config: Any) -> dict[str, object]:
    """Return the options that change what the weights compute, with each `auto` as vLLM resolved it."""
    model, cache, lora = config.model_config, config.cache_config, config.lora_config
    dtype = dtype_name(model.dtype)
    options = {name: getattr(arguments, name) for name in _CHANGE_ANSWERS}
    options |= cache_dtypes(vars(cache), dtype) | {
        "dtype": dtype,
        # A quantized checkpoint names its method in config.json, and vLLM's name for that depends on the GPU.
        "quantization": None if model.model_arch_config.quantization_config else model.quantization,
        "lora_dtype": dtype_name(lora.lora_dtype) if lora and lora.lora_dtype != model.dtype else None,
        "logprobs_mode": None if model.logprobs_mode == "raw_logprobs" else model.logprobs_mode,
        "random_weights": arguments.load_format == "dummy",
    }
    return {name: value for name, value in options.items() if value}


def cache_dtypes(cache_config: Mapping[str, Any], dtype: str) -> dict[str, object]:
    """Return the dtypes in vLLM's `CacheConfig` that differ from what `auto` would give."""
    found: dict[str, object] = {}
    # vLLM also fills in the Mamba types for a model that has no such layers.
    has_mamba = str(cache_config.get("mamba_block_size")) != "None"
    for name in ("cache_dtype", *(("mamba_cache_dtype", "mamba_ssm_cache_dtype") if has_mamba else ())):
        inherited = found.get("mamba_cache_dtype", dtype)
        if (own := dtype_name(cache_config.get(name, "auto"))) not in ("auto", inherited):
            found[name] = own
    return found


def engine_arguments(settings: EngineSettings, **defaults: object) -> Any:
    from vllm import AsyncEngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    def refuse(message: str) -> NoReturn:
        raise UserError(f"Bad option for vLLM: {message.rstrip('.')}.")

    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser(prog="tailrace engine", add_help=False))
    parser.error = refuse
    parser.set_defaults(**defaults)
    args = [arg for arg in settings.engine_args if not _negates_plain_switch(arg, parser)]
    return AsyncEngineArgs.from_cli_args(parser.parse_args([*_shared_args(settings), *args]))


def _negates_plain_switch(arg: str, parser: Any) -> bool:
    """Detect a `--no-FLAG`, made from a config file's `false`, that vLLM lacks as FLAG is off anyway."""
    if not arg.startswith("--no-"):
        return False
    _, unknown = parser.parse_known_args([arg])
    return bool(unknown) and parser.get_default(arg.removeprefix("--no-").replace("-", "_")) is False


def _shared_args(settings: EngineSettings) -> list[str]:
    args = ["--trust-remote-code"] if settings.trust_remote_code else []
    for name in _SHARED:
        if (value := getattr(settings, name)) is not None:
            args.append(f"--{name.replace('_', '-')}={os.path.expanduser(str(value))}")
    for name in ("override_generation_config", "mm_processor_kwargs"):
        if value := getattr(settings, name):
            args += [f"--{name.replace('_', '-')}", json.dumps(value)]
    if settings.hf_token:
        args += ["--hf-token", settings.hf_token.get_secret_value()]
    return args
