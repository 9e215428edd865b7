"""`/v1/completions`."""

import asyncio
from array import array
from typing import Any, cast

from tailrace_gateway.api.common.choices import MAX_ECHOED_TOKENS, apply_choice_options
from tailrace_gateway.api.common.constraints import requested_output_format
from tailrace_gateway.api.common.errors import invalid
from tailrace_gateway.api.common.generation import Draft, limit_thinking, text_generation
from tailrace_gateway.api.common.operations import JsonBody, Operation, queueable
from tailrace_gateway.api.common.prompt_logprobs import ask_for_prompt_logprobs
from tailrace_gateway.api.common.sampling import check_token_ids, is_token_ids
from tailrace_gateway.api.common.validation import parse
from tailrace_gateway.api.completions.offsets import partial_tokens
from tailrace_gateway.offload import offload
from tailrace_gateway.routing.catalog import ModelCatalog
from tailrace_gateway.types import Caller, GenerationRequest, ServedModel
from tailrace_schemas.api.base import MAX_CHOICES
from tailrace_schemas.api.completions import Completion, CompletionRequest
from tailrace_schemas.api.events import COMPLETION_EVENTS
from tailrace_schemas.records.heartbeats import PROMPT_LOGPROBS
from tailrace_schemas.records.job import TokenIds

MAX_ECHOED_CHARS = 32 << 20
# Looking up one token takes about as long as processing this many bytes of a body.
_TOKEN_WEIGHT = 64


class CompletionsApi:
    def __init__(self, catalog: ModelCatalog) -> None:
        self._catalog = catalog

    def operations(self) -> list[Operation]:
        path = "/v1/completions"
        return [queueable(path, self.create_completion, Completion, CompletionRequest, COMPLETION_EVENTS)]

    async def create_completion(self, body: JsonBody, caller: Caller) -> GenerationRequest:
        """Continue one prompt, or each of several."""
        asked, draft = await offload(body.weight, _read, body.fields)
        model = await self._catalog.model(
            asked.model,
            caller.allowed_models,
            conversation=draft.conversation,
            has_token_ids=is_token_ids(asked.prompt),
        )
        sent = _prompts(asked)
        prompts = [await _tokens(prompt, asked, model, caller) for prompt in sent]
        generation = await text_generation(draft, model, prompts)
        apply_choice_options(generation, asked)
        ask_for_prompt_logprobs(generation, asked, echoes=bool(asked.echo))
        if asked.max_tokens == 0:
            generation.stops_after = "measuring" if generation.prompt_logprobs is None else "prompt_logprobs"
            generation.required_features.append(PROMPT_LOGPROBS)
        if asked.thinking_token_budget is not None:
            limit_thinking(
                generation, asked, [await model.prompter.ends_in_reasoning(ids) for ids in generation.prompts]
            )
        if asked.echo:
            generation.view["echo"] = await _echoes(sent, prompts, generation)
        if generation.view.get("echo_logprobs"):
            weight = _TOKEN_WEIGHT * sum(map(len, generation.prompts))
            generation.view["partial_tokens"] = await offload(weight, partial_tokens, generation)
        generation.weight = body.weight
        return generation


def _read(body: dict[str, Any]) -> tuple[CompletionRequest, Draft]:
    asked = parse(CompletionRequest, body)
    if (count := len(_prompts(asked))) * (asked.n or 1) > MAX_CHOICES:
        raise invalid("n", f"{count} prompts times `n` make more than {MAX_CHOICES} choices.")
    if asked.max_tokens == 0 and not asked.echo and asked.prompt_logprobs is None:
        raise invalid("max_tokens", "`max_tokens` may be 0 only with `echo` or `prompt_logprobs`.")
    # An engine generates at least one token, even if the token is discarded.
    limit = 1 if asked.max_tokens == 0 else asked.max_tokens
    shape = requested_output_format(asked.response_format)
    return asked, Draft("completions", "cmpl-", asked, "prompt", limit, asked.logprobs, shape)


async def _tokens(
    prompt: str | list[int], asked: CompletionRequest, model: ServedModel, caller: Caller
) -> TokenIds:
    # One prompt is quick enough for the event loop, but a request may have a thousand.
    await asyncio.sleep(0)
    if isinstance(prompt, str):
        special = asked.add_special_tokens is not False
        return await model.prompter.text(prompt, special, caller.cache_owner(asked.cache_salt))
    check_token_ids(prompt, model.card, "prompt")
    return array("I", prompt)


async def _echoes(
    sent: list[str | list[int]], prompts: list[TokenIds], generation: GenerationRequest
) -> list[str]:
    """Return each prompt's text as it was sent, or decode it if it was sent as ids or was truncated."""
    if generation.echoed_tokens > MAX_ECHOED_TOKENS:
        raise invalid("echo", f"`echo` would repeat more than {MAX_ECHOED_TOKENS} tokens.")
    echoes, length = [], 0
    for prompt, tokens, kept in zip(sent, prompts, generation.prompts, strict=True):
        await asyncio.sleep(0)
        is_whole = isinstance(prompt, str) and len(kept) == len(tokens)
        echo = str(prompt) if is_whole else await generation.model.prompter.decode(kept)
        echoes.append(echo)
        length += generation.n * len(echo)
        if length > MAX_ECHOED_CHARS:
            raise invalid("echo", f"`echo` would repeat more than {MAX_ECHOED_CHARS} characters.")
    return echoes


def _prompts(asked: CompletionRequest) -> list[str | list[int]]:
    prompt = asked.prompt
    single = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
    return cast(list[str | list[int]], [prompt] if single else prompt)
