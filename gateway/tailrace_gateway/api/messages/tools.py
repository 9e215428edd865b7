"""Reads a Messages request's tools, and the changes that its turns make to them."""

from collections.abc import Iterator

from tailrace_gateway.api.common.errors import required
from tailrace_gateway.api.common.tools import ToolConfig, ToolDefinition
from tailrace_schemas.api.messages import Block, CountTokensRequest

TOOL_CHANGES = ("tool_addition", "tool_removal")


def messages_tool_config(asked: CountTokensRequest) -> ToolConfig:
    tools = {f"tools[{index}]": tool for index, tool in enumerate(asked.tools or ())}
    param_of = {tool.name: param for param, tool in tools.items()}
    removed: dict[str | None, bool] = {}
    for param, block in _changes(asked):
        changed = required(block.tool, f"{param}.tool")
        if tool := changed.definition:
            # A later definition replaces an earlier one.
            tools.pop(param_of.get(tool.name, ""), None)
            param_of[tool.name] = f"{param}.tool.definition"
            tools[param_of[tool.name]] = tool
        if name := tool.name if tool else changed.name:
            removed[name] = block.type == "tool_removal"
    offers, hosted = [], {}
    for param, tool in tools.items():
        if removed.get(tool.name):
            continue
        if tool.type is None or tool.type == "custom":
            name, schema_param = required(tool.name, f"{param}.name"), f"{param}.input_schema"
            offers.append(
                ToolDefinition.of(name, tool.description, tool.input_schema, schema_param, tool.strict)
            )
        else:
            hosted[param] = tool.type
    tool_config = _with_choice(offers, asked)
    if not asked.tool_choice or asked.tool_choice.type != "none":
        tool_config.refuse_hosted(hosted)
    return tool_config


def _changes(asked: CountTokensRequest) -> Iterator[tuple[str, Block]]:
    for turn_index, turn in enumerate(asked.messages):
        for index, block in enumerate(turn.content if isinstance(turn.content, list) else ()):
            if block.type in TOOL_CHANGES:
                yield f"messages[{turn_index}].content[{index}]", block
            for position, change in enumerate(block.tool_changes or ()):
                yield f"messages[{turn_index}].content[{index}].tool_changes[{position}]", change


def _with_choice(offers: list[ToolDefinition], asked: CountTokensRequest) -> ToolConfig:
    if (choice := asked.tool_choice) is None:
        return ToolConfig(offers)
    parallel = not choice.disable_parallel_tool_use
    if choice.type == "tool":
        return ToolConfig(offers, "named", [required(choice.name, "tool_choice.name")], parallel)
    return ToolConfig(offers, "required" if choice.type == "any" else choice.type, None, parallel)
