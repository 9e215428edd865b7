"""Anthropic's `/v1/messages`."""

from aiohttp import web

from tailrace_gateway.api.common.constraints import Shape
from tailrace_gateway.api.common.operations import Operation
from tailrace_gateway.api.common.orders import Draft, cache_owner, chat_order, strings
from tailrace_gateway.api.common.validation import parse
from tailrace_gateway.api.common.wire import json_response
from tailrace_gateway.api.messages.conversation import read_messages
from tailrace_gateway.ports import CORE
from tailrace_schemas.api.messages import CountTokensRequest, Message, MessagesRequest, TokenCount


async def create_message(request: web.Request) -> web.StreamResponse:
    """Answer a conversation, in Anthropic's format."""
    core = request.app[CORE]
    asked = parse(MessagesRequest, await core.body(request))
    conversation, toolbox = read_messages(asked)
    draft = Draft(
        api="messages",
        id_prefix="msg_",
        options=asked,
        prompt_param="messages",
        max_tokens=asked.max_tokens,
        shape=_shape(asked),
        toolbox=toolbox,
        stop=strings(asked.stop_sequences),
    )
    model = await core.model(asked.model)
    prompt = await model.prompter.chat(conversation, cache_owner(core.tenant(request), asked))
    order = await chat_order(draft, model, conversation.messages, prompt)
    order.user = asked.user or (asked.metadata.user_id if asked.metadata else None)
    order.view = {
        "hide_reasoning": asked.thinking is not None and asked.thinking.display == "omitted",
        "fills_context": order.sampling.max_tokens < (asked.max_tokens or 0),
    }
    return await core.answer(request, order)


async def count_tokens(request: web.Request) -> web.Response:
    """Count the tokens of the prompt that the same request for a message would get."""
    core = request.app[CORE]
    asked = parse(CountTokensRequest, await core.body(request))
    model = await core.model(asked.model)
    prompt = await model.prompter.chat(read_messages(asked)[0], core.tenant(request))
    return json_response({"input_tokens": len(prompt.tokens)})


def _shape(asked: MessagesRequest) -> Shape | None:
    if asked.output_config and asked.output_config.format:
        return Shape("json_schema", asked.output_config.format.schema_, "output_config.format.schema")
    if asked.output_format:
        return Shape("json_schema", asked.output_format.schema_, "output_format.schema")
    return None


OPERATIONS = [
    Operation(
        "POST",
        "/v1/messages",
        create_message,
        Message,
        (MessagesRequest,),
        streams=True,
        headers=("Tailrace-Resumable",),
    ),
    Operation("POST", "/v1/messages/count_tokens", count_tokens, TokenCount, (CountTokensRequest,)),
]
