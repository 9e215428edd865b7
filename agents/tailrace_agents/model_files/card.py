"""Puts the model card together, with the defaults that vLLM would derive."""

import logging
from typing import Any

from tailrace_agents.model_files.folders import ModelSource, read_json
from tailrace_agents.model_files.generation import generation_config, max_tokens_ceiling, sampling_defaults
from tailrace_agents.model_files.pooling import POOLING_FILES, pooling_length, read_pooler
from tailrace_agents.model_files.templates import choose_parsers, load_templates
from tailrace_agents.model_files.tokenizer import load_tokenizer, read_tokenizer_config
from tailrace_agents.model_files.upstream import ask_upstream
from tailrace_runtime.errors import UserError
from tailrace_runtime.service.settings import AUTO_LENGTH, EngineSettings
from tailrace_schemas.api.base import MAX_LOGPROBS
from tailrace_schemas.records.model_card import ModelCard

log = logging.getLogger(__name__)

SMALL_FILES = (
    "config.json",
    "params.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    *POOLING_FILES,
)
_LENGTH_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "max_target_positions",
    "max_sequence_length",
    "max_seq_length",
    "seq_len",
)
_UNKNOWN_LENGTH = 2048
# For these kinds of RoPE scaling, the config's length already includes the factor.
_SCALED_ROPES = ("su", "longrope", "llama3", "yarn", "deepseek_yarn", "deepseek_llama_scaling")


def served_names(settings: EngineSettings) -> list[str]:
    """Return the names that clients use for the model. This blocks, because `upstream` asks its server."""
    if settings.served_model_name:
        return settings.served_model_name
    return ask_upstream(settings).names if settings.engine == "upstream" else [settings.model]


def load_card(settings: EngineSettings) -> ModelCard:
    """Build the model card. This blocks, and may download a few small files."""
    if settings.engine != "upstream":
        return _read_card(settings)
    served = ask_upstream(settings)
    limits = [limit for limit in (served.max_model_len, settings.max_model_len) if limit and limit > 0]
    update: dict[str, Any] = {"max_model_len": min(limits, default=None)}
    if "model" in settings.model_fields_set:
        return _read_card(settings.model_copy(update=update))
    try:
        return _read_card(settings.model_copy(update=update | {"model": settings.tokenizer or served.root}))
    except UserError as error:
        reason = str(error).rstrip(".")
        raise UserError(f"{reason}; if the upstream's model files are elsewhere, give --model.") from None


def language_config(outer: dict[str, Any]) -> dict[str, Any]:
    """Flatten the config of a model that also takes images, which nests its language model's config."""
    return outer | (outer.get("text_config") or outer.get("llm_config") or outer.get("language_config") or {})


def _read_card(settings: EngineSettings) -> ModelCard:
    model, vocabulary = ModelSource.of_model(settings), ModelSource.of_tokenizer(settings)
    folder = model.fetch(SMALL_FILES)
    tokenizer_folder = folder if vocabulary == model else vocabulary.fetch(SMALL_FILES)
    # Mistral's own format has params.json instead.
    outer = read_json(folder / "config.json") or read_json(folder / "params.json")
    config = language_config(outer)
    generation = read_json(folder / "generation_config.json")
    chosen = generation_config(generation, settings)
    tokenizer_config = read_tokenizer_config(tokenizer_folder)

    tokenizer, special = load_tokenizer(tokenizer_folder, tokenizer_config, outer.get("model_type"), settings)
    vocab_size = config.get("vocab_size") or max(tokenizer.get_vocab().values()) + 1
    length = _context_length(config, tokenizer_config, settings)
    pooler = read_pooler(folder, outer, settings)
    if settings.harmless_labels and not (pooler and pooler.labels):
        raise UserError(f"--harmless-labels needs a classifier, and {settings.model} is not one.")
    if pooler:
        if pooler.labels and not (pooler.is_multi_label or pooler.harmless_labels):
            log.warning("Moderation will flag every text: name the harmless labels with --harmless-labels.")
        if settings.max_model_len in (None, AUTO_LENGTH):
            length = pooling_length(folder, tokenizer_config, length)
        return ModelCard(
            tokenizer_json=tokenizer.to_str(),
            special_tokens=special,
            eos_token_ids=[],
            vocab_size=vocab_size,
            max_model_len=length,
            pooler=pooler,
        )

    templates = load_templates(tokenizer_folder, tokenizer_config, outer.get("architectures") or [], settings)
    if not templates:
        log.warning("%s has no chat template: chat requests need --chat-template.", settings.model)
    tool_parser, reasoning_parser = choose_parsers(templates, special, settings)

    own_eos = tokenizer.token_to_id(special["eos_token"]) if "eos_token" in special else None
    eos = [own_eos, *(source.get("eos_token_id") for source in (generation, outer, config, chosen))]
    return ModelCard(
        tokenizer_json=tokenizer.to_str(),
        chat_templates=templates,
        special_tokens=special,
        eos_token_ids=_token_ids(eos, vocab_size),
        vocab_size=vocab_size,
        max_model_len=length,
        tool_parser=tool_parser,
        reasoning_parser=reasoning_parser,
        sampling_defaults=sampling_defaults(chosen),
        template_defaults=settings.default_chat_template_kwargs,
        max_tokens_ceiling=max_tokens_ceiling(chosen, settings),
        max_logprobs=settings.max_logprobs if 0 <= settings.max_logprobs < MAX_LOGPROBS else MAX_LOGPROBS,
    )


def _token_ids(values: list[Any], vocab_size: int) -> list[int]:
    flat = [each for value in values for each in (value if isinstance(value, list) else [value])]
    return list(dict.fromkeys(each for each in flat if isinstance(each, int) and 0 <= each < vocab_size))


def _context_length(
    config: dict[str, Any], tokenizer_config: dict[str, Any], settings: EngineSettings
) -> int:
    stated = config.get("model_max_length") or min(
        (config[k] for k in _LENGTH_KEYS if config.get(k)), default=0
    )
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    kind = rope.get("rope_type") or rope.get("type")
    if kind and kind not in _SCALED_ROPES and "gemma3" not in config.get("model_type", ""):
        stated *= rope.get("factor") or 1
    if settings.max_model_len and settings.max_model_len != AUTO_LENGTH:
        # vLLM has options that stretch a context, and checks the length itself.
        if stated and settings.max_model_len > stated and settings.engine == "transformers":
            raise UserError(
                f"--max-model-len {settings.max_model_len} is more than the model's {int(stated)}."
            )
        return settings.max_model_len
    if kind == "longrope":
        return int(config.get("original_max_position_embeddings") or stated)
    # A tokenizer with no limit gives 1e30.
    limit = tokenizer_config.get("model_max_length") or 0
    return int(stated or (limit if 0 < limit < 1e9 else _UNKNOWN_LENGTH))
