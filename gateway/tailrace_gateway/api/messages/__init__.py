"""Anthropic's `/v1/messages`."""

from typing import Any

from tailrace_gateway.api.common.constraints import Shape
from tailrace_gateway.api.common.counting import token_count
from tailrace_gateway.api.common.images import ChatPrompts
from tailrace_gateway.api.common.operations import Inquiry, JsonBody, Operation, Outcome
from tailrace_gateway.api.common.orders import Draft, cache_owner, chat_order, opening_digest, strings
from tailrace_gateway.api.common.validation import parse
from tailrace_gateway.api.messages.conversation import read_messages
from tailrace_gateway.offload import offload
from tailrace_gateway.prompting import Conversation
from tailrace_gateway.streams.hub import Hub
from tailrace_gateway.types import Caller, Order
from tailrace_schemas.api.events import MESSAGE_EVENTS
from tailrace_schemas.api.messages import CountTokensRequest, Message, MessagesRequest, TokenCount


async def create_message(inquiry: Inquiry) -> Order:
    """Answer a conversation, in Anthropic's format."""
    return await prepare(inquiry.body, inquiry.caller, inquiry.hub)


async def prepare(body: JsonBody, caller: Caller, hub: Hub) -> Order:
    asked, conversation, draft = await offload(body.weight, _read, body.fields)
    model = await hub.catalog.model(asked.model, caller.allowed_models, conversation=draft.conversation)
    prompt = await ChatPrompts(model, hub.settings, caller, cache_owner(caller.key_name, asked)).render(
        conversation
    )
    order = await chat_order(draft, model, prompt)
    limit = None if draft.prewarm else asked.max_tokens
    order.view = {
        "hide_reasoning": asked.thinking is not None and asked.thinking.display == "omitted",
        "fills_context": order.sampling.max_tokens < (limit or 0),
        **({"is_measured": True, "max_tokens": limit} if order.images else {}),
    }
    order.weight = body.weight
    return order


def _read(body: dict[str, Any]) -> tuple[MessagesRequest, Conversation, Draft]:
    asked = parse(MessagesRequest, body)
    conversation, toolbox = read_messages(asked)
    draft = Draft(
        api="messages",
        id_prefix="msg_",
        options=asked,
        prompt_param="messages",
        max_tokens=asked.max_tokens,
        prewarm=asked.max_tokens == 0,
        shape=_shape(asked),
        toolbox=toolbox,
        conversation=opening_digest(conversation.messages),
        stop=strings(asked.stop_sequences),
        thinking_budget=asked.thinking.budget_tokens if asked.thinking else None,
    )
    return asked, conversation, draft


async def count_tokens(inquiry: Inquiry) -> Outcome:
    """Count the tokens of the prompt that the same request for a message would get."""
    body = inquiry.body
    asked = await offload(body.weight, parse, CountTokensRequest, body.fields)
    conversation, _ = await offload(body.weight, read_messages, asked)
    model = await inquiry.hub.catalog.model(asked.model, inquiry.caller.allowed_models)
    caller = inquiry.caller
    prompt = await ChatPrompts(model, inquiry.hub.settings, caller, caller.key_name).render(conversation)
    return token_count(model, prompt, body.weight)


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
        events=MESSAGE_EVENTS,
        headers=("Tailrace-Resumable",),
    ),
    Operation("POST", "/v1/messages/count_tokens", count_tokens, TokenCount, (CountTokensRequest,)),
]
