"""Anthropic's `/v1/messages`."""

from typing import Any

from tailrace_gateway.api.common.constraints import OutputFormat
from tailrace_gateway.api.common.counting import token_count
from tailrace_gateway.api.common.generation import Draft, chat_generation, opening_digest, strings
from tailrace_gateway.api.common.images import ChatPrompts
from tailrace_gateway.api.common.operations import ApiRequest, JsonBody, Operation, Outcome, queueable
from tailrace_gateway.api.common.validation import parse
from tailrace_gateway.api.messages.conversation import read_messages
from tailrace_gateway.offload import offload
from tailrace_gateway.prompting import Conversation
from tailrace_gateway.routing.catalog import ModelCatalog
from tailrace_gateway.types import Caller, GenerationRequest
from tailrace_runtime.service.settings import StreamSettings
from tailrace_schemas.api.events import MESSAGE_EVENTS
from tailrace_schemas.api.messages import CountTokensRequest, Message, MessagesRequest, TokenCount


class MessagesApi:
    def __init__(self, settings: StreamSettings, catalog: ModelCatalog) -> None:
        self._settings = settings
        self._catalog = catalog

    def operations(self) -> list[Operation]:
        return [
            queueable("/v1/messages", self.create_message, Message, MessagesRequest, MESSAGE_EVENTS),
            Operation(
                "POST",
                "/v1/messages/count_tokens",
                self.count_tokens,
                TokenCount,
                (CountTokensRequest,),
                counts_tokens=True,
            ),
        ]

    async def create_message(self, body: JsonBody, caller: Caller) -> GenerationRequest:
        """Answer a conversation, in Anthropic's format."""
        asked, conversation, draft = await offload(body.weight, _read, body.fields)
        model = await self._catalog.model(
            asked.model, caller.allowed_models, conversation=draft.conversation, opening=draft.opening
        )
        prompt = await ChatPrompts(model, self._settings, caller, asked.cache_salt).render(conversation)
        generation = await chat_generation(draft, model, prompt)
        limit = None if draft.prewarm else asked.max_tokens
        generation.view = {
            "hide_reasoning": asked.thinking is not None and asked.thinking.display == "omitted",
            "fills_context": generation.sampling.max_tokens < (limit or 0),
            **({"is_measured": True, "max_tokens": limit} if generation.images else {}),
        }
        generation.weight = body.weight
        return generation

    async def count_tokens(self, request: ApiRequest) -> Outcome:
        """Count the tokens of the prompt that the same request for a message would get."""
        body, caller = request.body, request.caller
        asked = await body.parse(CountTokensRequest)
        conversation, _ = await offload(body.weight, read_messages, asked)
        model = await self._catalog.model(asked.model, caller.allowed_models)
        prompt = await ChatPrompts(model, self._settings, caller).render(conversation)
        return token_count(model, prompt, body.weight)


def _read(body: dict[str, Any]) -> tuple[MessagesRequest, Conversation, Draft]:
    asked = parse(MessagesRequest, body)
    conversation, tool_config = read_messages(asked)
    draft = Draft(
        api="messages",
        id_prefix="msg_",
        options=asked,
        prompt_param="messages",
        max_tokens=asked.max_tokens,
        prewarm=asked.max_tokens == 0,
        shape=_shape(asked),
        tool_config=tool_config,
        conversation=opening_digest(conversation.messages),
        stop=strings(asked.stop_sequences),
        thinking_budget=asked.thinking.budget_tokens if asked.thinking else None,
    )
    return asked, conversation, draft


def _shape(asked: MessagesRequest) -> OutputFormat | None:
    if asked.output_config and asked.output_config.format:
        return OutputFormat("json_schema", asked.output_config.format.schema_, "output_config.format.schema")
    if asked.output_format:
        return OutputFormat("json_schema", asked.output_format.schema_, "output_format.schema")
    return None
