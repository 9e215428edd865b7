"""Reads a chat request's messages and tools."""

from typing import Any

from tailrace_gateway.api.common.content import text_of
from tailrace_gateway.api.common.errors import invalid
from tailrace_gateway.api.common.tools import Offer, Toolbox
from tailrace_gateway.prompting import Conversation
from tailrace_schemas.api.chat import AllowedToolsChoice, ChatMessage, ChatPrompt, NamedToolChoice, Thinking


def tool_call(call_id: str | None, name: str, arguments: str | dict[str, Any] | None) -> dict[str, Any]:
    """An earlier call, as the prompter takes it."""
    call = {"type": "function", "function": {"name": name, "arguments": arguments or "{}"}}
    return call if call_id is None else {"id": call_id, **call}


def assistant_message(texts: list[str], thoughts: list[str], calls: list[dict[str, Any]]) -> dict[str, Any]:
    """An earlier turn of an API that splits it into blocks. The texts were one before calls split them."""
    message: dict[str, Any] = {"role": "assistant", "content": "".join(texts)}
    if reasoning := "\n".join(filter(None, thoughts)):
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = calls
    return message


def read_chat(asked: ChatPrompt, body: dict[str, Any]) -> tuple[Conversation, Toolbox]:
    continues = bool(asked.continue_final_message)
    if continues and asked.add_generation_prompt:
        raise invalid(
            "continue_final_message",
            "`continue_final_message` and `add_generation_prompt` exclude each other.",
        )
    toolbox = _toolbox(asked, body)
    conversation = Conversation(
        messages=[_message(message, index) for index, message in enumerate(asked.messages)],
        tools=toolbox.shown(),
        template_kwargs=asked.chat_template_kwargs or {},
        add_generation_prompt=not continues and asked.add_generation_prompt is not False,
        continue_final_message=continues,
        add_special_tokens=bool(asked.add_special_tokens),
        documents=asked.documents or None,
        reasoning_effort=asked.reasoning_effort,
        thinking=asked.thinking.type != "disabled"
        if isinstance(asked.thinking, Thinking)
        else asked.thinking,
        verbosity=asked.verbosity,
    )
    return conversation, toolbox


def _message(message: ChatMessage, index: int) -> dict[str, Any]:
    content = message.content
    if not isinstance(content, str):
        param = f"messages[{index}].content"
        if content is None and message.role not in ("assistant", "tool"):
            raise invalid(param, f"`{param}` is required.", "missing_required_parameter")
        content = message.refusal if content is None else text_of(content, param)
    result: dict[str, Any] = {"role": message.role, "content": content}
    if message.name is not None:
        result["name"] = message.name
    if message.role == "assistant":
        if reasoning := message.reasoning_content or message.reasoning:
            result["reasoning_content"] = reasoning
        if message.tool_calls:
            result["tool_calls"] = [
                tool_call(call.id, call.function.name, call.function.arguments) for call in message.tool_calls
            ]
    elif message.role == "tool" and message.tool_call_id is not None:
        result["tool_call_id"] = message.tool_call_id
    return result


def _toolbox(asked: ChatPrompt, body: dict[str, Any]) -> Toolbox:
    offers = []
    for index, tool in enumerate(asked.tools or ()):
        # Templates print a tool as JSON, so its keys keep the client's order.
        sent, checked = body["tools"][index]["function"], vars(tool.function)
        function = {key: checked[key] for key in sent if checked.get(key) is not None}
        offers.append(Offer(function, f"tools[{index}].function.parameters", bool(tool.function.strict)))
    choice, parallel = asked.tool_choice, asked.parallel_tool_calls is not False
    if isinstance(choice, NamedToolChoice):
        return Toolbox(offers, "named", [choice.function.name], parallel)
    if isinstance(choice, AllowedToolsChoice):
        names = [tool.function.name for tool in choice.allowed_tools.tools]
        return Toolbox(offers, choice.allowed_tools.mode, names, parallel)
    return Toolbox(offers, choice or "auto", None, parallel)
