"""A request's `mcp` tools. The model sees each server as a namespace of functions."""

from collections.abc import Mapping
from itertools import takewhile
from typing import Any, TypeAlias

from tailrace_gateway.api.common.errors import invalid, quoted
from tailrace_gateway.api.common.tools import DISPENSABLE
from tailrace_gateway.api.common.validation import parse_part
from tailrace_gateway.api.mcp.servers import McpServer, McpServers
from tailrace_gateway.api.responses.items import Item
from tailrace_schemas.api.response_options import (
    McpApprovalFilters,
    McpTool,
    McpToolFilter,
    ResponseTool,
    ToolChoice,
    ToolName,
)
from tailrace_schemas.api.responses import ResponseRequest
from tailrace_schemas.records.runs import McpCall

MAX_SERVERS = 16
# The tools of each server, by its label, as an `mcp_list_tools` item has them.
Listings: TypeAlias = Mapping[str, list[dict[str, Any]]]
_CREDENTIALS = {"authorization", "headers"}


class McpRequest:
    def __init__(self, fields: dict[str, Any], asked: ResponseRequest, items: list[Item]) -> None:
        """Raise `ApiError` for a mistake in the tools, or in the approvals among the last items."""
        self._asked = asked
        self.tools: dict[str, McpTool] = {}
        self._params: dict[str, str] = {}
        others = asked.tools or []
        positions = [index for index, tool in enumerate(others) if tool.type == "mcp"]
        self.approved = _approved_calls(items)
        if len(positions) > MAX_SERVERS:
            raise invalid("tools", f"A request may name {MAX_SERVERS} MCP servers.")
        namespaces = {tool.name for tool in others if tool.type == "namespace"}
        for index in positions if asked.tool_choice != "none" or self.approved else ():
            tool = parse_part(McpTool, fields["tools"][index], param := f"tools[{index}]")
            if (label := tool.server_label) in self.tools or label in namespaces:
                raise invalid(
                    f"{param}.server_label", f"Two servers or namespaces are named {quoted(label)}."
                )
            if any(name.lower() != "authorization" for name in tool.headers or ()):
                raise invalid(
                    f"{param}.headers", "Of an MCP server's headers, a request may set only `Authorization`."
                )
            self.tools[label], self._params[label] = tool, param
        for call in self.approved:
            if call.server_label not in self.tools:
                raise invalid("tools", f"An approved call needs the MCP server {quoted(call.server_label)}.")

    def server(self, label: str, servers: McpServers, team: str | None) -> McpServer:
        return servers.find(self.tools[label], team, self._params[label])

    def authorization(self, label: str) -> str | None:
        """Return the caller's own `Authorization` header for a server."""
        tool = self.tools[label]
        if token := (tool.authorization or "").strip():
            return token if token.lower().startswith("bearer ") else f"Bearer {token}"
        return next(iter((tool.headers or {}).values()), "").strip() or None

    def allows(self, label: str, tool: dict[str, Any]) -> bool:
        allowed = self.tools[label].allowed_tools
        return (
            tool["name"] in allowed if isinstance(allowed, list) else not allowed or _matches(allowed, tool)
        )

    def needs_approval(self, label: str, tool: dict[str, Any]) -> bool:
        rule = self.tools[label].require_approval
        if not isinstance(rule, McpApprovalFilters):
            return rule != "never"
        is_exempt = rule.never is not None and _matches(rule.never, tool) and _is_set(rule.never)
        return not is_exempt or bool(rule.always and _is_set(rule.always) and _matches(rule.always, tool))

    def for_turn(self, listings: Listings, *, has_called: bool) -> ResponseRequest:
        """Return the request with these tools as functions. `tool_choice` demands only the first call."""
        asked = self._asked
        if not self.tools:
            return asked
        tools = [tool for tool in asked.tools or () if not tool.type.startswith(("mcp", *DISPENSABLE))]
        for label, listed in listings.items():
            functions = [
                ResponseTool.model_construct(
                    type="function",
                    name=one["name"],
                    description=one.get("description"),
                    parameters=one["input_schema"],
                )
                for one in listed
            ]
            about = self.tools[label].server_description
            tools.append(ResponseTool(type="namespace", name=label, description=about, tools=functions))
        return asked.model_copy(update={"tools": tools, "tool_choice": self._choice(listings, has_called)})

    def echo(self, echo: dict[str, Any]) -> dict[str, Any]:
        """Add these tools to a response's echo of its request."""
        if not self.tools:
            return echo
        tools = [tool.model_dump(exclude=_CREDENTIALS, exclude_none=True) for tool in self.tools.values()]
        choice = self._asked.tool_choice or "auto"
        shown = choice if isinstance(choice, str) else choice.model_dump(exclude_none=True)
        return echo | {"tools": echo["tools"] + tools, "tool_choice": shown}

    def _choice(self, listings: Listings, has_called: bool) -> str | ToolChoice | None:
        choice = self._asked.tool_choice
        if not isinstance(choice, ToolChoice):
            return "auto" if has_called and choice == "required" else choice
        is_list = choice.type == "allowed_tools"
        if not is_list and (has_called or choice.type != "mcp"):
            return "auto" if has_called else choice
        chosen: list[ToolName] = []
        for one in (choice.tools or []) if is_list else [choice]:
            listed = listings.get(one.server_label or "", ()) if one.type == "mcp" else ()
            names = [tool["name"] for tool in listed if one.name in (None, tool["name"])]
            chosen += [
                one,
                *(ToolName(type="function", name=name, namespace=one.server_label) for name in names),
            ]
        mode = choice.mode if is_list else "required"
        mode = "auto" if has_called and mode == "required" else mode
        return ToolChoice.model_construct(type="allowed_tools", mode=mode, tools=chosen)


def without_credentials(fields: dict[str, Any]) -> dict[str, Any]:
    """Return a valid request's fields without what its tools have for MCP servers."""
    tools = [
        {name: tool[name] for name in tool.keys() - _CREDENTIALS} if tool.get("type") == "mcp" else tool
        for tool in fields.get("tools") or ()
    ]
    return fields | {"tools": tools} if tools else fields


def may_repeat(tool: dict[str, Any]) -> bool:
    """Return whether the tool's server says that a second call does no harm."""
    return _is_read_only(tool) or (tool.get("annotations") or {}).get("idempotentHint") is True


def _is_read_only(tool: dict[str, Any]) -> bool:
    return (tool.get("annotations") or {}).get("readOnlyHint") is True


def _is_set(wanted: McpToolFilter) -> bool:
    return wanted.tool_names is not None or wanted.read_only is not None


def _matches(wanted: McpToolFilter, tool: dict[str, Any]) -> bool:
    is_named = wanted.tool_names is None or tool["name"] in wanted.tool_names
    return is_named and wanted.read_only in (None, _is_read_only(tool))


def _approved_calls(items: list[Item]) -> list[McpCall]:
    """Return the calls that have been approved since the model last spoke, and have not been made."""
    latest = takewhile(
        lambda item: item.get("role") != "assistant" and item["type"] != "mcp_call", reversed(items)
    )
    if not (newest_first := [item for item in latest if item["type"] == "mcp_approval_response"]):
        return []
    requests = {item.get("id"): item for item in items if item["type"] == "mcp_approval_request"}
    made = {item.get("approval_request_id") for item in items if item["type"] == "mcp_call"}
    answers: dict[str, bool] = {}
    for answer in reversed(newest_first):
        if (request_id := answer["approval_request_id"]) not in requests:
            raise invalid("input", f"No `mcp_approval_request` in the input has the id {quoted(request_id)}.")
        answers[request_id] = answer["approve"]
    return [
        McpCall.model_validate(requests[request_id] | {"approval_request_id": request_id})
        for request_id, approves in answers.items()
        if approves and request_id not in made
    ]
