"""Function, custom and namespaced tools, all shown to the model as plain functions."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from tailrace_gateway.api.common.errors import invalid, quoted, required, unsupported
from tailrace_gateway.api.common.tools import ToolConfig, ToolDefinition
from tailrace_gateway.api.responses.items import TOOL_ITEMS, Item
from tailrace_schemas.api.response_options import ResponseTool, ToolChoice, ToolName
from tailrace_schemas.api.responses import ResponseRequest

_CALLABLE = ("function", "custom")


class _ListedTool(NamedTuple):
    tool: ResponseTool
    name: str
    namespace: ResponseTool | None
    param: str

    @property
    def key(self) -> tuple[str | None, str]:
        return self.namespace.name if self.namespace else None, self.name


class ToolIndex:
    """The tools of a request and of its items, under the names by which the model knows them."""

    def __init__(self, asked: ResponseRequest, items: list[Item]) -> None:
        self._asked = asked
        hosted: dict[str, str] = {}
        members = list(_members(asked.tools or [], "tools", None, hosted))
        known = {member.key for member in members}
        # A later item's definition of a tool replaces an earlier item's, but not the request's.
        added: dict[tuple[str | None, str], _ListedTool] = {}
        for item in items:
            if item["type"] in TOOL_ITEMS:
                tools = [ResponseTool.model_validate(tool) for tool in item["tools"]]
                listed = _members(tools, f"{item.get('param', 'input')}.tools", None, hosted)
                added |= {member.key: member for member in listed if member.key not in known}
        members += added.values()
        uses = Counter(member.name for member in members)
        # A name gets its namespace as a prefix only if two tools would otherwise share it.
        self._members = [
            (f"{m.key[0]}__{m.name}" if m.namespace and uses[m.name] > 1 else m.name, m) for m in members
        ]
        self._shown = {member.key: shown for shown, member in self._members}
        self.tool_config = self._toolbox()
        if self.echoed_choice() != "none":
            self.tool_config.refuse_hosted(hosted)

    def shown_name(self, name: str, namespace: str | None) -> str:
        return self._shown.get((namespace, name), name)

    def calls(self) -> dict[str, dict[str, Any]]:
        """Map each name that the model may use for a custom or namespaced tool to its call item's fields."""
        calls: dict[str, dict[str, Any]] = {}
        for shown, member in self._members:
            namespace, name = member.key
            kind = "custom_tool_call" if member.tool.type == "custom" else "function_call"
            fields = {"type": kind, "name": name}
            if namespace:
                calls |= dict.fromkeys(
                    [shown, f"{namespace}.{name}", f"{namespace}__{name}"], fields | {"namespace": namespace}
                )
            elif member.tool.type == "custom":
                calls[shown] = fields
        return {
            name: fields
            for name, fields in calls.items()
            if fields["name"] == name or (None, name) not in self._shown
        }

    def echoed_tools(self) -> list[dict[str, Any]]:
        """Return the tools as the model sees them, which is also the only form Open Responses allows."""
        defaults = {"type": "function", "description": None, "parameters": None}
        return [defaults | offer.function | {"strict": offer.strict} for offer in self.tool_config.offers]

    def echoed_choice(self) -> str | dict[str, Any]:
        choice = self._asked.tool_choice
        if not isinstance(choice, ToolChoice):
            return choice or "auto"
        if choice.type != "allowed_tools":
            return _flat(choice)
        if choice.mode == "none":
            return "none"
        tools = [_flat(tool) for tool in choice.tools or () if tool.type in _CALLABLE]
        return {"type": "allowed_tools", "mode": choice.mode or "auto", "tools": tools}

    def _toolbox(self) -> ToolConfig:
        offers = [_offer(shown, member) for shown, member in self._members]
        choice, parallel = self._asked.tool_choice, self._asked.parallel_tool_calls is not False
        if not isinstance(choice, ToolChoice):
            return ToolConfig(offers, choice or "auto", None, parallel)
        mode: Literal["none", "auto", "required", "named"]
        if choice.type == "allowed_tools":
            if choice.tools is None:
                raise invalid("tool_choice.tools", "`tool_choice.tools` is required.")
            mode, chosen = choice.mode or "auto", [tool for tool in choice.tools if tool.type in _CALLABLE]
        elif choice.type in _CALLABLE:
            mode, chosen = "named", [choice]
        else:
            raise unsupported("tool_choice", f"The hosted tool {quoted(choice.type)} is not supported.")
        return ToolConfig(offers, mode, [self._chosen(tool) for tool in chosen], parallel)

    def _chosen(self, tool: ToolName) -> str:
        if tool.name is None:
            raise invalid("tool_choice", "`tool_choice` must give the tool's `name`.")
        return self.shown_name(tool.name, tool.namespace)


def _flat(tool: ToolName) -> dict[str, Any]:
    return tool.model_dump(include={"type", "name", "namespace"}, exclude_none=True)


def _members(
    tools: list[ResponseTool], param: str, namespace: ResponseTool | None, hosted: dict[str, str]
) -> Iterator[_ListedTool]:
    """Yield the tools that the model can call, and note the types of the others in `hosted`."""
    for index, tool in enumerate(tools):
        at = f"{param}[{index}]"
        if tool.type not in (*_CALLABLE, "namespace"):
            hosted[at] = tool.type
            continue
        name = required(tool.name, f"{at}.name")
        if tool.type != "namespace":
            yield _ListedTool(tool, name, namespace, at)
        elif namespace is None:
            yield from _members(tool.tools or [], f"{at}.tools", tool, hosted)
        else:
            raise invalid(at, "A namespace cannot hold another.")


def _offer(shown: str, member: _ListedTool) -> ToolDefinition:
    tool, description = member.tool, member.tool.description
    if group := member.namespace:
        # The namespace is described once, on its first tool.
        about = group.description if group.tools and tool is group.tools[0] else None
        description = f"{description or ''}\n\nPart of {group.name}. {about or ''}".strip()
    if tool.type == "function":
        return ToolDefinition.of(
            shown, description, tool.parameters, f"{member.param}.parameters", tool.strict
        )
    text: dict[str, Any] = {"type": "string", "description": "The tool's whole input, as plain text."}
    if (grammar := tool.format) and grammar.definition:
        if grammar.syntax == "regex":
            text["pattern"] = f"^(?:{grammar.definition})$"
        else:
            text["description"] += f" It must follow this Lark grammar:\n{grammar.definition}"
    schema = {
        "type": "object",
        "properties": {"input": text},
        "required": ["input"],
        "additionalProperties": False,
    }
    return ToolDefinition.of(shown, description, schema, f"{member.param}.format", "pattern" in text)
