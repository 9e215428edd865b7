"""Renders a conversation as prompt text."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from tailrace_gateway.errors import ApiError
from tailrace_gateway.prompting.budget import Budget
from tailrace_gateway.prompting.conversation import Conversation, Tool
from tailrace_gateway.prompting.history import template_input
from tailrace_gateway.prompting.images import ImageSlots
from tailrace_gateway.prompting.probes import find_dialect, sample
from tailrace_gateway.prompting.switches import Switches
from tailrace_gateway.prompting.template import RESERVED, ChatTemplate, cut_at_tag, tag_end
from tailrace_gateway.prompting.tools import flattened
from tailrace_runtime.formats import tool_format

_GREETING = [{"role": "user", "content": "Hello"}]


class ChatFormat:
    """A chat template, with the capabilities that probing detected."""

    def __init__(
        self, template: ChatTemplate, tool_parser: str | None, defaults: Mapping[str, Any] | None = None
    ) -> None:
        self.template = template
        self.dialect = find_dialect(template, tool_parser, tool_format(tool_parser or "hermes").call_ids)
        self.sample = sample(template, self.dialect)
        # `Prompter` sets this once the tokenizer is loaded.
        self.images: ImageSlots | None = None
        self._switches = Switches(
            template, template_input(_GREETING, [], self.dialect, Budget()), defaults or {}
        )

    def render(self, conversation: Conversation, budget: Budget) -> str:
        self._check(conversation)
        try:
            return self._render(conversation, budget)
        except ApiError:
            # Several templates fail on valid schemas, such as an enum of numbers.
            tools = [tool if self._takes(tool, budget) else flattened(tool) for tool in conversation.tools]
            if tools == conversation.tools:
                raise
        return self._render(replace(conversation, tools=tools), budget)

    def _takes(self, tool: Tool, budget: Budget) -> bool:
        budget.check()
        try:
            self._render(Conversation(_GREETING, [tool]), budget)
        except ApiError:
            return False
        return True

    def _render(self, conversation: Conversation, budget: Budget) -> str:
        messages, continuing = conversation.messages, conversation.continue_final_message
        if continuing:
            messages = tag_end(messages)
        instruction = self._switches.instruction(conversation)
        variables = template_input(messages, conversation.tools, self.dialect, budget, instruction)
        variables["documents"] = conversation.documents
        variables["add_generation_prompt"] = conversation.add_generation_prompt and not continuing
        variables |= self._switches.variables(conversation)
        render = partial(self.template.render_within, budget)
        text = self.images.render(variables, render, budget) if self.images else render(variables)
        return cut_at_tag(text) if continuing else text

    def _check(self, conversation: Conversation) -> None:
        if reserved := RESERVED.intersection(conversation.template_kwargs):
            message = f"chat_template_kwargs cannot set {', '.join(sorted(reserved))}."
            raise ApiError(400, message, param="chat_template_kwargs")
        if conversation.documents and "documents" not in self.template.variables:
            message = "The model's chat template does not show documents. Put them in a message."
            raise ApiError(400, message, param="documents")
