"""`/tokenize`, `/detokenize` and `/tokenizer_info`."""

import asyncio

from tailrace_gateway.api.chat.conversation import read_chat
from tailrace_gateway.api.common.errors import unsupported
from tailrace_gateway.api.common.images import ChatPrompts
from tailrace_gateway.api.common.operations import ApiRequest, Operation, Outcome
from tailrace_gateway.api.common.sampling import check_token_ids
from tailrace_gateway.api.common.validation import parse
from tailrace_gateway.offload import offload
from tailrace_gateway.routing.catalog import ModelCatalog
from tailrace_gateway.types import ServedModel
from tailrace_runtime.service.settings import StreamSettings
from tailrace_schemas.api.tokenize import (
    Detokenized,
    DetokenizeRequest,
    TokenizeChat,
    Tokenized,
    TokenizerInfo,
    TokenizerRequest,
    TokenizeText,
)
from tailrace_schemas.records.job import TokenIds

_NAMES_AT_ONCE = 4096


class TokenizeApi:
    def __init__(self, settings: StreamSettings, catalog: ModelCatalog) -> None:
        self._settings = settings
        self._catalog = catalog

    def operations(self) -> list[Operation]:
        return [
            Operation("POST", "/tokenize", self.tokenize, Tokenized, (TokenizeText, TokenizeChat)),
            Operation("POST", "/detokenize", self.detokenize, Detokenized, (DetokenizeRequest,)),
            Operation("GET", "/tokenizer_info", self.tokenizer_info, TokenizerInfo, query=TokenizerRequest),
        ]

    async def tokenize(self, request: ApiRequest) -> Outcome:
        """Turn text, or a conversation as chat would render it, into token ids."""
        body, caller = request.body, request.caller
        asked: TokenizeText | TokenizeChat
        if body.fields.get("messages") is None:
            asked = await body.parse(TokenizeText)
        else:
            asked = await body.parse(TokenizeChat)
        model = await self._catalog.model(asked.model, caller.allowed_models, task=None)
        if isinstance(asked, TokenizeChat):
            conversation, _ = await offload(body.weight, read_chat, asked, body.fields)
            prompt = await ChatPrompts(model, self._settings, caller).render(conversation)
            if prompt.images:
                message = "Only an engine can count an image's tokens; use /v1/messages/count_tokens."
                raise unsupported(prompt.images[0].param, message)
            tokens = prompt.tokens
        else:
            special = asked.add_special_tokens is not False
            tokens = await model.prompter.text(asked.prompt, special, caller.key_name)
        return {
            "count": len(tokens),
            "max_model_len": model.card.max_model_len,
            "tokens": tokens.tolist(),
            "token_strs": await _names(model, tokens) if asked.return_token_strs else None,
        }

    async def detokenize(self, request: ApiRequest) -> Outcome:
        """Turn token ids into text."""
        asked = await request.body.parse(DetokenizeRequest)
        model = await self._catalog.model(asked.model, request.caller.allowed_models, task=None)
        check_token_ids(asked.tokens, model.card, "tokens")
        return {"prompt": await model.prompter.decode(asked.tokens)}

    async def tokenizer_info(self, request: ApiRequest) -> Outcome:
        """Get a model's special tokens and chat template."""
        query = parse(TokenizerRequest, dict(request.query))
        card = (await self._catalog.model(query.model, request.caller.allowed_models, task=None)).card
        return {
            **card.special_tokens,
            # This transformers class loads a tokenizer.json unchanged.
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_max_length": card.max_model_len,
            "chat_template": card.chat_templates.get("default"),
        }


async def _names(model: ServedModel, tokens: TokenIds) -> list[str]:
    names: list[str] = []
    for start in range(0, len(tokens), _NAMES_AT_ONCE):
        names += model.prompter.token_strings(tokens[start : start + _NAMES_AT_ONCE])
        await asyncio.sleep(0)
    return names
