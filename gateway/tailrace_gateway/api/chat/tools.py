"""Reads a chat request's tools."""

from typing import Any

from tailrace_gateway.api.common.errors import invalid
from tailrace_gateway.api.common.tools import ToolConfig, ToolDefinition
from tailrace_gateway.api.common.validation import parse_part
from tailrace_schemas.api.chat import (
    AllowedToolsChoice,
    ChatPrompt,
    ChatTool,
    Function,
    FunctionName,
    MoreTools,
    NamedToolChoice,
)


def chat_tool_config(asked: ChatPrompt, body: dict[str, Any]) -> ToolConfig:
    if asked.functions:
        return _legacy_toolbox(asked, body)
    if isinstance(asked.function_call, FunctionName):
        raise invalid("function_call", "`function_call` needs `functions`. With `tools`, use `tool_choice`.")
    offers = _offers(asked.tools or [], body, "")
    offers += _offers_in_messages(asked, body, {offer.function["name"] for offer in offers})
    choice, parallel = asked.tool_choice, asked.parallel_tool_calls is not False
    if isinstance(choice, NamedToolChoice):
        return ToolConfig(offers, "named", [choice.function.name], parallel)
    if isinstance(choice, AllowedToolsChoice):
        names = [tool.function.name for tool in choice.allowed_tools.tools]
        return ToolConfig(offers, choice.allowed_tools.mode, names, parallel)
    return ToolConfig(offers, choice or "auto", None, parallel)


def _legacy_toolbox(asked: ChatPrompt, body: dict[str, Any]) -> ToolConfig:
    """Read the legacy `functions` field. Its response format can hold only one call."""
    if asked.tools:
        raise invalid("functions", "Give either `tools` or `functions`, not both.")
    offers = [
        _offer(function, body["functions"][index], f"functions[{index}]")
        for index, function in enumerate(asked.functions or ())
    ]
    if isinstance(choice := asked.function_call, FunctionName):
        return ToolConfig(offers, "named", [choice.name], parallel=False)
    return ToolConfig(offers, choice or "auto", None, parallel=False)


def _offers_in_messages(asked: ChatPrompt, body: dict[str, Any], known: set[str]) -> list[ToolDefinition]:
    offers = []
    for index, message in enumerate(asked.messages):
        if not message.tools or message.role not in ("system", "developer"):
            continue
        sent, where = body["messages"][index], f"messages[{index}]"
        for offer in _offers(parse_part(MoreTools, sent, where).tools, sent, f"{where}."):
            if (name := offer.function["name"]) not in known:
                known.add(name)
                offers.append(offer)
    return offers


def _offers(tools: list[ChatTool], holder: dict[str, Any], prefix: str) -> list[ToolDefinition]:
    return [
        _offer(tool.function, holder["tools"][index]["function"], f"{prefix}tools[{index}].function")
        for index, tool in enumerate(tools)
    ]


def _offer(function: Function, sent: dict[str, Any], param: str) -> ToolDefinition:
    """Keep the client's key order, because templates print a tool as JSON."""
    checked = vars(function)
    shown = {key: checked[key] for key in sent if checked.get(key) is not None}
    return ToolDefinition(shown, f"{param}.parameters", bool(function.strict))
