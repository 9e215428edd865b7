"""`/tokenize` and `/detokenize`."""

import asyncio

from aiohttp import web

from tailrace_gateway.api.chat.conversation import read_chat
from tailrace_gateway.api.common.errors import invalid
from tailrace_gateway.api.common.operations import Operation
from tailrace_gateway.api.common.sampling import check_token_ids
from tailrace_gateway.api.common.validation import parse
from tailrace_gateway.api.common.wire import json_response
from tailrace_gateway.ports import CORE, Core, ServedModel
from tailrace_schemas.api.tokenize import (
    Detokenized,
    DetokenizeRequest,
    TokenizeChat,
    Tokenized,
    TokenizeText,
)
from tailrace_schemas.job import TokenIds

_NAMES_AT_ONCE = 4096


async def tokenize(request: web.Request) -> web.Response:
    """Turn text, or a conversation as chat would render it, into token ids."""
    core = request.app[CORE]
    body, tenant = await core.body(request), core.tenant(request)
    asked = parse(TokenizeText, body) if body.get("messages") is None else parse(TokenizeChat, body)
    model = await _model(core, asked.model)
    if isinstance(asked, TokenizeChat):
        tokens = (await model.prompter.chat(read_chat(asked, body)[0], tenant)).tokens
    else:
        tokens = await model.prompter.text(asked.prompt, asked.add_special_tokens is not False, tenant)
    return json_response(
        {
            "count": len(tokens),
            "max_model_len": model.card.max_model_len,
            "tokens": tokens.tolist(),
            "token_strs": await _names(model, tokens) if asked.return_token_strs else None,
        }
    )


async def detokenize(request: web.Request) -> web.Response:
    """Turn token ids into text."""
    core = request.app[CORE]
    asked = parse(DetokenizeRequest, await core.body(request))
    model = await _model(core, asked.model)
    check_token_ids(asked.tokens, model.card, "tokens")
    return json_response({"prompt": await model.prompter.decode(asked.tokens)})


async def _names(model: ServedModel, tokens: TokenIds) -> list[str]:
    names: list[str] = []
    for start in range(0, len(tokens), _NAMES_AT_ONCE):
        names += model.prompter.token_strings(tokens[start : start + _NAMES_AT_ONCE])
        await asyncio.sleep(0)
    return names


async def _model(core: Core, name: str | None) -> ServedModel:
    if name is not None:
        return await core.model(name)
    models = await core.models()
    if len({model.hash for model in models}) != 1:
        raise invalid("model", "`model` is required unless just one is served.", "missing_required_parameter")
    return models[0]


OPERATIONS = [
    Operation("POST", "/tokenize", tokenize, Tokenized, (TokenizeText, TokenizeChat)),
    Operation("POST", "/detokenize", detokenize, Detokenized, (DetokenizeRequest,)),
]
