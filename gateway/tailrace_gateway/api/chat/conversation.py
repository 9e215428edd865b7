"""Reads a chat request's messages."""

from typing import Any

from tailrace_gateway.api.chat.tools import chat_tool_config
from tailrace_gateway.api.common.content import joined, pieces_of, text_of, thinking_of
from tailrace_gateway.api.common.errors import invalid
from tailrace_gateway.api.common.tools import ToolConfig
from tailrace_gateway.prompting import Conversation
from tailrace_schemas.api.chat import ChatMessage, ChatPrompt, ChatReasoning, Thinking


def tool_call(call_id: str | None, name: str, arguments: str | dict[str, Any] | None) -> dict[str, Any]:
    """Return a tool call from the history in the form that the prompter expects."""
    call = {"type": "function", "function": {"name": name, "arguments": arguments or "{}"}}
    return call if call_id is None else {"id": call_id, **call}


def assistant_message(texts: list[str], thoughts: list[str], calls: list[dict[str, Any]]) -> dict[str, Any]:
    """Merge a turn's blocks into one message. Texts get no separator, since only calls had split them."""
    message: dict[str, Any] = {"role": "assistant", "content": "".join(texts)}
    if reasoning := "\n".join(filter(None, thoughts)):
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = calls
    return message


def read_chat(asked: ChatPrompt, body: dict[str, Any]) -> tuple[Conversation, ToolConfig]:
    continues = bool(asked.continue_final_message)
    if continues and asked.add_generation_prompt:
        raise invalid(
            "continue_final_message",
            "`continue_final_message` and `add_generation_prompt` exclude each other.",
        )
    tool_config = chat_tool_config(asked, body)
    conversation = Conversation(
        messages=_messages(asked.messages),
        tools=tool_config.shown(),
        template_kwargs=asked.chat_template_kwargs or {},
        add_generation_prompt=not continues and asked.add_generation_prompt is not False,
        continue_final_message=continues,
        add_special_tokens=bool(asked.add_special_tokens),
        documents=asked.documents or None,
        reasoning_effort=asked.reasoning_effort or reasoning_options(asked).effort,
        thinking=reasoning_options(asked).enabled,
        verbosity=asked.verbosity,
    )
    return conversation, tool_config


def reasoning_options(asked: ChatPrompt) -> ChatReasoning:
    """Merge the different providers' reasoning options into one."""
    nested = asked.reasoning
    if not isinstance(nested, ChatReasoning):
        nested = ChatReasoning(enabled=nested)
    thinking, budget = asked.thinking, nested.max_tokens
    if isinstance(thinking, Thinking):
        budget = budget if thinking.budget_tokens is None else thinking.budget_tokens
        thinking = thinking.is_on
    switches = (thinking, asked.enable_thinking, nested.enabled)
    enabled = next((switch for switch in switches if switch is not None), None)
    return nested.model_copy(update={"enabled": enabled, "max_tokens": budget})


def _messages(sent: list[ChatMessage]) -> list[dict[str, Any]]:
    messages = []
    # A legacy `function_call` has no id, so a `function` message answers the latest call.
    function_call_id = None
    for index, message in enumerate(sent):
        written = _message(message, f"messages[{index}].content")
        if message.role == "assistant" and (called := message.function_call) and not message.tool_calls:
            function_call_id = f"call_{index}"
            written["tool_calls"] = [tool_call(function_call_id, called.name, called.arguments)]
        elif message.role == "function":
            written |= {"role": "tool", "tool_call_id": function_call_id}
        messages.append(written)
    return messages


def _message(message: ChatMessage, param: str) -> dict[str, Any]:
    content, is_result = message.content, message.role in ("tool", "function")
    if content is None and not (message.role == "assistant" or is_result or message.tools):
        raise invalid(param, f"`{param}` is required.", "missing_required_parameter")
    result: dict[str, Any] = {"role": message.role}
    if content is None:
        result["content"] = message.refusal
    elif is_result or message.role == "user":
        result["content"] = joined(pieces_of(content, param, is_result=is_result))
    else:
        result["content"] = text_of(content, param)
    if message.name is not None:
        result["name"] = message.name
    if message.role == "assistant":
        if reasoning := message.reasoning_content or message.reasoning or thinking_of(message.content, param):
            result["reasoning_content"] = reasoning
        if message.tool_calls:
            result["tool_calls"] = [
                tool_call(call.id, call.function.name, call.function.arguments) for call in message.tool_calls
            ]
    elif message.role == "tool" and message.tool_call_id is not None:
        result["tool_call_id"] = message.tool_call_id
    return result
