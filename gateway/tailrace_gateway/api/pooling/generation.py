"""Fits inputs to a model that generates nothing, and builds their generation request."""

import asyncio
from array import array
from typing import TypeVar, cast

from tailrace_gateway.api.common.errors import invalid
from tailrace_gateway.api.common.sampling import check_token_ids
from tailrace_gateway.errors import ApiError
from tailrace_gateway.offload import offload
from tailrace_gateway.types import Caller, GenerationRequest, ServedModel
from tailrace_schemas.api.pooling import InputRequest, PoolingRequest
from tailrace_schemas.records.job import Parsing, Pooling, Sampling, TokenIds

# This limits the total of a request's inputs, which go through Kafka together.
MAX_ALL_TOKENS = 1 << 21
# This many short inputs are tokenized in one iteration of the event loop.
_INPUTS_AT_ONCE, _SHORT_CHARS = 16, 256

Cuttable = TypeVar("Cuttable", str, TokenIds)


class Inputs:
    """Tokenizes the texts of one request."""

    def __init__(self, asked: PoolingRequest, model: ServedModel, caller: Caller, *, may_cut: bool) -> None:
        self._asked, self._model, self._may_cut = asked, model, may_cut
        self._tenant = caller.cache_owner(asked.cache_salt)
        self._texts = self._all_tokens = 0
        context, keep = model.card.max_model_len, asked.truncate_prompt_tokens
        self._most = context if keep is None or keep == -1 else min(keep, context)

    def room(self, special_tokens: int = 0, texts: int = 1) -> int:
        """Return how many tokens an input's texts may have in total. Each text must keep at least one."""
        if self._most < (least := special_tokens + texts):
            message = f"`truncate_prompt_tokens` must be at least {least} to leave any text, or -1."
            raise invalid("truncate_prompt_tokens", message)
        return self._most - special_tokens

    async def tokens(self, text: str, param: str) -> TokenIds:
        """Tokenize the text without adding special tokens."""
        self._texts += 1
        if self._texts % _INPUTS_AT_ONCE == 0 or len(text) > _SHORT_CHARS:
            await asyncio.sleep(0)
        assert self._model.card.pooler
        if self._model.card.pooler.lowercases:
            text = await offload(len(text), text.lower)
        while True:
            try:
                return await self._model.prompter.text(text, False, self._tenant, param)
            except ApiError as error:
                if not self._may_cut or error.code != "context_length_exceeded":
                    raise
            # The tokenizer only gives up far beyond the context length, so half the text still fills it.
            text = self.cut(text, len(text) // 2)

    def cut(self, whole: Cuttable, length: int) -> Cuttable:
        if not self._may_cut or len(whole) <= length:
            return whole
        return whole[len(whole) - length :] if self._asked.truncation_side == "left" else whole[:length]

    def checked(self, prompt: TokenIds, param: str) -> TokenIds:
        if not prompt:
            raise invalid(param, f"`{param}` has no tokens.")
        if len(prompt) > self._most:
            message = (
                f"`{param}` makes {len(prompt)} tokens, but this model's maximum context length is "
                f"{self._most} tokens. Shorten it, or set `truncate_prompt_tokens` to -1."
            )
            raise invalid(param, message, "context_length_exceeded")
        self._all_tokens += len(prompt)
        if self._all_tokens > MAX_ALL_TOKENS:
            raise invalid(param, f"A request's inputs may have {MAX_ALL_TOKENS} tokens together.")
        return prompt


async def read_prompts(asked: InputRequest, model: ServedModel, caller: Caller) -> list[TokenIds]:
    inputs = Inputs(asked, model, caller, may_cut=asked.truncate_prompt_tokens is not None)
    is_single = isinstance(asked.input, str) or not asked.input or isinstance(asked.input[0], int)
    opening = closing = array("I")
    if asked.add_special_tokens is not False:
        opening, closing = model.prompter.framing.opening, model.prompter.framing.closing
    prompts = []
    all_sent = cast(list[str | list[int]], [asked.input] if is_single else asked.input)
    for index, sent in enumerate(all_sent):
        param = "input" if is_single else f"input[{index}]"
        if isinstance(sent, str):
            text = inputs.cut(await inputs.tokens(sent, param), inputs.room(len(opening) + len(closing)))
            prompts.append(inputs.checked(opening + text + closing, param))
        else:
            await asyncio.sleep(0)
            check_token_ids(sent, model.card, param)
            prompts.append(inputs.checked(inputs.cut(array("I", sent), inputs.room()), param))
    return prompts


def pooling_generation(
    api: str,
    id_prefix: str,
    asked: PoolingRequest,
    model: ServedModel,
    prompts: list[TokenIds],
    pooling: Pooling,
) -> GenerationRequest:
    pooling.use_activation = asked.use_activation
    return GenerationRequest(
        api=api,
        id_prefix=id_prefix,
        model=model,
        prompts=prompts,
        sampling=Sampling(max_tokens=1),
        parsing=Parsing(),
        stream=False,
        pooling=pooling,
        engine_options=asked.engine_options or {},
        priority=asked.priority or 0,
        cache_salt=asked.cache_salt or None,
        user=next(iter(asked.users), None),
        other_users=asked.users[1:],
        request_id=asked.request_id,
        weight=sum(prompt.itemsize * len(prompt) for prompt in prompts),
    )
