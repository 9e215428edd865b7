"""`/v1/chat/completions`."""

from typing import Any

from tailrace_gateway.api.chat.conversation import read_chat, reasoning_options
from tailrace_gateway.api.common.choices import apply_choice_options
from tailrace_gateway.api.common.constraints import requested_output_format
from tailrace_gateway.api.common.errors import invalid
from tailrace_gateway.api.common.generation import Draft, chat_generation, opening_digest
from tailrace_gateway.api.common.images import ChatPrompts
from tailrace_gateway.api.common.moderation import ask_for_moderation
from tailrace_gateway.api.common.operations import JsonBody, Operation, queueable
from tailrace_gateway.api.common.prompt_logprobs import ask_for_prompt_logprobs
from tailrace_gateway.api.common.validation import parse
from tailrace_gateway.offload import offload
from tailrace_gateway.prompting import Conversation
from tailrace_gateway.routing.catalog import ModelCatalog
from tailrace_gateway.types import Caller, GenerationRequest
from tailrace_runtime.service.settings import StreamSettings
from tailrace_schemas.api.chat import ChatCompletion, ChatRequest
from tailrace_schemas.api.events import CHAT_EVENTS


class ChatApi:
    def __init__(self, settings: StreamSettings, catalog: ModelCatalog) -> None:
        self._settings = settings
        self._catalog = catalog

    def operations(self) -> list[Operation]:
        path = "/v1/chat/completions"
        return [queueable(path, self.create_chat_completion, ChatCompletion, ChatRequest, CHAT_EVENTS)]

    async def create_chat_completion(self, body: JsonBody, caller: Caller) -> GenerationRequest:
        """Answer a conversation."""
        asked, conversation, draft = await offload(body.weight, _read, body.fields)
        model = await self._catalog.model(
            asked.model, caller.allowed_models, conversation=draft.conversation, opening=draft.opening
        )
        prompt = await ChatPrompts(model, self._settings, caller, asked.cache_salt).render(conversation)
        generation = await chat_generation(draft, model, prompt)
        apply_choice_options(generation, asked)
        ask_for_prompt_logprobs(generation, asked)
        ask_for_moderation(generation, asked.moderation, caller)
        if asked.include_reasoning is False or reasoning_options(asked).exclude:
            generation.view["hide_reasoning"] = True
        if asked.functions:
            generation.view["function_call"] = True
        generation.weight = body.weight
        return generation


def _read(body: dict[str, Any]) -> tuple[ChatRequest, Conversation, Draft]:
    asked = parse(ChatRequest, body)
    if asked.top_logprobs and not asked.logprobs:
        raise invalid("top_logprobs", "`top_logprobs` needs `logprobs: true`.")
    conversation, tool_config = read_chat(asked, body)
    draft = Draft(
        api="chat",
        id_prefix="chatcmpl-",
        options=asked,
        prompt_param="messages",
        max_tokens=asked.max_completion_tokens or asked.max_tokens,
        logprobs=(asked.top_logprobs or 0) if asked.logprobs else None,
        shape=requested_output_format(asked.response_format),
        tool_config=tool_config,
        conversation=opening_digest(conversation.messages),
        thinking_budget=reasoning_options(asked).max_tokens,
    )
    return asked, conversation, draft
