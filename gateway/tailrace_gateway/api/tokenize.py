"""`/tokenize`, `/detokenize` and `/tokenizer_info`."""

import asyncio

from tailrace_gateway.api.chat.conversation import read_chat
from tailrace_gateway.api.common.errors import unsupported
from tailrace_gateway.api.common.images import ChatPrompts
from tailrace_gateway.api.common.operations import Inquiry, Operation, Outcome
from tailrace_gateway.api.common.sampling import check_token_ids
from tailrace_gateway.api.common.validation import parse
from tailrace_gateway.offload import offload
from tailrace_gateway.types import ServedModel
from tailrace_schemas.api.tokenize import (
    Detokenized,
    DetokenizeRequest,
    TokenizeChat,
    Tokenized,
    TokenizerInfo,
    TokenizerRequest,
    TokenizeText,
)
from tailrace_schemas.job import TokenIds

_NAMES_AT_ONCE = 4096


async def tokenize(inquiry: Inquiry) -> Outcome:
    """Turn text, or a conversation as chat would render it, into token ids."""
    (body, weight), tenant = inquiry.body, inquiry.caller.key_name
    asked: TokenizeText | TokenizeChat
    if body.get("messages") is None:
        asked = await offload(weight, parse, TokenizeText, body)
    else:
        asked = await offload(weight, parse, TokenizeChat, body)
    model = await inquiry.hub.catalog.model(asked.model, inquiry.caller.allowed_models, task=None)
    if isinstance(asked, TokenizeChat):
        conversation, _ = await offload(weight, read_chat, asked, body)
        prompt = await ChatPrompts(model, inquiry.hub.settings, inquiry.caller, tenant).render(conversation)
        if prompt.images:
            message = (
                "Only an engine knows an image's tokens. /v1/messages/count_tokens asks one for their number."
            )
            raise unsupported(prompt.images[0].param, message)
        tokens = prompt.tokens
    else:
        tokens = await model.prompter.text(asked.prompt, asked.add_special_tokens is not False, tenant)
    return {
        "count": len(tokens),
        "max_model_len": model.card.max_model_len,
        "tokens": tokens.tolist(),
        "token_strs": await _names(model, tokens) if asked.return_token_strs else None,
    }


async def detokenize(inquiry: Inquiry) -> Outcome:
    """Turn token ids into text."""
    asked = await offload(inquiry.body.weight, parse, DetokenizeRequest, inquiry.body.fields)
    model = await inquiry.hub.catalog.model(asked.model, inquiry.caller.allowed_models, task=None)
    check_token_ids(asked.tokens, model.card, "tokens")
    return {"prompt": await model.prompter.decode(asked.tokens)}


async def tokenizer_info(inquiry: Inquiry) -> Outcome:
    """Tell a model's special tokens and chat template."""
    card = (
        await inquiry.hub.catalog.model(
            parse(TokenizerRequest, dict(inquiry.query)).model, inquiry.caller.allowed_models, task=None
        )
    ).card
    return {
        **card.special_tokens,
        # The class of transformers that reads a tokenizer.json as it stands.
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


OPERATIONS = [
    Operation("POST", "/tokenize", tokenize, Tokenized, (TokenizeText, TokenizeChat)),
    Operation("POST", "/detokenize", detokenize, Detokenized, (DetokenizeRequest,)),
    Operation("GET", "/tokenizer_info", tokenizer_info, TokenizerInfo, query=TokenizerRequest),
]
