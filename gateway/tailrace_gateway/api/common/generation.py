"""Builds the `GenerationRequest` for every API that generates text."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

from tailrace_gateway.api.common.constraints import OutputFormat, constraint_for, single_output_format
from tailrace_gateway.api.common.errors import invalid, unsupported
from tailrace_gateway.api.common.sampling import fit_prompt, sampling_for
from tailrace_gateway.api.common.tools import ToolConfig
from tailrace_gateway.prompting import Prompt
from tailrace_gateway.types import GenerationRequest, ServedModel
from tailrace_schemas.api.generation import Generation
from tailrace_schemas.records.guards import Repetition
from tailrace_schemas.records.heartbeats import IMAGES, PROMPT_LOGPROBS, STRUCTURAL_TAGS, THINKING_BUDGET
from tailrace_schemas.records.job import Constraint, Parsing, ThinkingLimit, TokenIds
from tailrace_schemas.records.model_card import ModelCard

_DIGESTED_PIECES = 8


@dataclass(slots=True)
class Draft:
    """The values that an API has read from its own fields, plus the options that all APIs share."""

    api: str
    id_prefix: str
    options: Generation
    # The error for an empty or overlong prompt names this field.
    prompt_param: str
    max_tokens: int | None
    logprobs: int | None = None
    shape: OutputFormat | None = None
    tool_config: ToolConfig = field(default_factory=ToolConfig)
    stop: list[str] = field(default_factory=list)
    # The API's own reasoning limit is best effort, unlike `thinking_token_budget`.
    thinking_budget: int | None = None
    # All turns of a conversation share this routing key. A key sent by the client overrides the API's.
    conversation: str | None = None
    # If true, the engine only prefills the prompt and generates nothing.
    prewarm: bool = False
    # Conversations with one system prompt often share a `prompt_cache_key`. The API's key tells them apart.
    opening: str | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        if self.options.prompt_cache_options and self.options.prompt_cache_options.prewarm:
            self.prewarm = True
        if self.options.prompt_cache_key and not self.options.session_id:
            self.opening = self.conversation
        self.conversation = self.options.prompt_cache_key or self.options.session_id or self.conversation
        self.shape = single_output_format(self.options, self.shape)
        self.tool_config.check_sizes()


def strings(value: str | list[str] | None) -> list[str]:
    return [value] if isinstance(value, str) else value or []


async def text_generation(draft: Draft, model: ServedModel, prompts: list[TokenIds]) -> GenerationRequest:
    """Build a generation request without parsers, so that all of its output is content."""
    options, card = draft.options, model.card
    if (draft.logprobs or 0) > card.max_logprobs:
        param = "logprobs" if draft.api == "completions" else "top_logprobs"
        raise invalid(param, f"`{param}` may be {card.max_logprobs} at most for this model.")
    prompts = [fit_prompt(tokens, options, draft.max_tokens, card, draft.prompt_param) for tokens in prompts]
    sampling = sampling_for(options, draft.max_tokens, draft.logprobs, card, max(map(len, prompts)))
    constraint = await constraint_for(draft.shape, draft.tool_config, card.tool_parser is not None)
    if constraint is not None:
        constraint.chat = constraint.may_reason = False
    generation = GenerationRequest(
        api=draft.api,
        id_prefix=draft.id_prefix,
        model=model,
        prompts=prompts,
        sampling=sampling,
        parsing=Parsing(
            stop=[stop for stop in dict.fromkeys(draft.stop + strings(options.stop)) if stop],
            include_stop_str_in_output=bool(options.include_stop_str_in_output),
            min_tokens=sampling.min_tokens,
            stop_token_ids=sampling.stop_token_ids,
            ignore_eos=sampling.ignore_eos,
            skip_special_tokens=_skips_special_tokens(options, card, constraint),
        ),
        stream=bool(options.stream),
        has_max_tokens=draft.max_tokens is not None,
        constraint=constraint,
        engine_options=(options.vllm_xargs or {}) | (options.engine_options or {}),
        required_features=[STRUCTURAL_TAGS] if constraint and constraint.structural_tag is not None else [],
        priority=options.priority or 0,
        cache_salt=options.cache_salt or None,
        user=next(iter(options.users), None),
        other_users=options.users[1:],
        request_id=options.request_id,
        conversation=draft.conversation,
    )
    if options.repetition_detection:
        generation.repetition = Repetition(**options.repetition_detection.model_dump())
    if draft.prewarm:
        sampling.max_tokens, sampling.min_tokens = 1, 0
        generation.stops_after = "measuring"
        generation.required_features.append(PROMPT_LOGPROBS)
    return generation


def _skips_special_tokens(options: Generation, card: ModelCard, constraint: Constraint | None) -> bool:
    """Keep special tokens under a grammar, which may match one by its text and would break without it."""
    if constraint and constraint.demands:
        return False
    if options.skip_special_tokens is not None:
        return options.skip_special_tokens
    return card.sampling_defaults.get("skip_special_tokens") is not False


async def chat_generation(draft: Draft, model: ServedModel, prompt: Prompt) -> GenerationRequest:
    """Build a generation request whose output is parsed for reasoning and tool calls."""
    for name in ("truncate_prompt_tokens", "mm_processor_kwargs"):
        if prompt.images and getattr(draft.options, name):
            raise unsupported(name, f"`{name}` is not supported with images.")
    generation = await text_generation(draft, model, [prompt.tokens])
    if prompt.images:
        generation.images = prompt.images
        generation.required_features.append(IMAGES)
    parsing, tool_config = generation.parsing, draft.tool_config
    parsing.tool_parser = model.card.tool_parser
    parsing.reasoning_parser = model.card.reasoning_parser
    parsing.starts_in_reasoning = prompt.starts_in_reasoning
    parsing.earlier_calls = prompt.earlier_calls
    if tool_config.mode != "none":
        parsing.tools = [offer.tool() for offer in tool_config.offers]
        parsing.tool_choice = tool_config.mode
        parsing.parallel_tool_calls = tool_config.parallel
    if constraint := generation.constraint:
        constraint.chat = True
        constraint.starts_in_reasoning = prompt.starts_in_reasoning
        constraint.may_reason = prompt.may_reason
    if prompt.may_reason or not model.prompter.reasons:
        limit_thinking(generation, draft.options, [prompt.starts_in_reasoning], draft.thinking_budget)
    return generation


def limit_thinking(
    generation: GenerationRequest,
    options: Generation,
    starts_in_reasoning: list[bool],
    preferred: int | None = None,
) -> None:
    """Enforce `thinking_token_budget` or raise. `preferred` never raises: agents send it to any model."""
    required = options.thinking_token_budget
    tokens = preferred if required is None else required
    if tokens is None or tokens < 0:
        return
    if not generation.model.prompter.reasons:
        if required is not None:
            message = "`thinking_token_budget` needs a model that is served with a reasoning parser."
            raise unsupported("thinking_token_budget", message)
        return
    if tokens < generation.sampling.max_tokens:
        may_call = bool(generation.parsing.tools)
        generation.thinking = ThinkingLimit(
            tokens=tokens, starts_in_reasoning=starts_in_reasoning, may_call=may_call
        )
        features = generation.preferred_features if required is None else generation.required_features
        features.append(THINKING_BUDGET)


def opening_digest(messages: list[dict[str, Any]]) -> str:
    """Hash the messages through the first user message, which all turns of a conversation share."""
    digest = hashlib.blake2b(digest_size=12)
    for message in messages:
        content = message["content"] or ""
        for piece in content[:_DIGESTED_PIECES] if isinstance(content, list) else [content]:
            text = piece if isinstance(piece, str) else piece.url
            digest.update(f"{len(text)} {text[:1024]} {text[-1024:]}".encode())
        if message["role"] == "user":
            break
    return digest.hexdigest()
