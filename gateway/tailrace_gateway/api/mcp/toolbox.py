"""Lists and calls the tools of one request's servers, and checks all that comes back."""

import logging
from collections import Counter
from typing import Any

from tailrace_gateway import instruments
from tailrace_gateway.api.common.json_schemas import check_schema
from tailrace_gateway.api.common.operations import JsonBody
from tailrace_gateway.api.common.tools import ToolConfig, ToolDefinition
from tailrace_gateway.api.common.wire import json_object
from tailrace_gateway.api.guarding.input import InputGuard
from tailrace_gateway.api.mcp.failures import McpFailure
from tailrace_gateway.api.mcp.request import McpRequest
from tailrace_gateway.api.mcp.servers import McpServers
from tailrace_gateway.api.responses.items import Item
from tailrace_gateway.errors import ApiError
from tailrace_gateway.retries import is_retryable, pause_after
from tailrace_runtime.encoding.json_values import dumps, loads
from tailrace_schemas.api.base import MAX_TOOLS
from tailrace_schemas.records.runs import McpCall

log = logging.getLogger("tailrace.gateway")
MAX_NAME = 256
MAX_FAILURE = 4000
# A shorter token is a placeholder, and may be an ordinary word.
SHORTEST_TOKEN = 8


class Toolbox:
    def __init__(
        self, request: McpRequest, servers: McpServers, guard: InputGuard, team: str | None, model: str
    ) -> None:
        self._request, self._servers, self._guard, self._team, self._model = (
            request,
            servers,
            guard,
            team,
            model,
        )
        # The guards' matches since the last turn of the model.
        self.hits: Counter[str] = Counter()

    async def listing(self, label: str, room: int) -> Item:
        """Return an `mcp_list_tools` item, with an error if the server has more than `room` tools."""
        server = self._request.server(label, self._servers, self._team)
        # Only a process that has servers has imported the library.
        from tailrace_gateway.api.mcp import client

        item: Item = {"type": "mcp_list_tools", "server_label": label, "tools": []}
        try:
            listed = await client.list_tools(server, self._request.authorization(label))
            tools = await self._checked(
                label, "tools", [one for one in listed if self._request.allows(label, one)]
            )
            await _check_tools(tools, room)
        except McpFailure as failure:
            log.warning("The MCP server %r did not list its tools", server.label)
            return item | {"error": (await self._checked_failure(label, failure)).message}
        return item | {"tools": tools}

    async def call(self, call: McpCall, max_characters: float) -> dict[str, Any]:
        """Return the payload of an `mcp_result` event."""
        label = call.server_label
        server = self._request.server(label, self._servers, self._team)
        from tailrace_gateway.api.mcp import client

        try:
            arguments = call.arguments
            if call.approval_request_id:
                # These have come from the client, and not straight from the model through the output rules.
                arguments = (await self._checked(label, "input", {"arguments": arguments}))["arguments"]
            if (parsed := json_object(arguments or "{}")) is None:
                raise McpFailure("The arguments are not a JSON object.")
            output = await client.call_tool(server, self._request.authorization(label), call.name, parsed)
            if len(output) > max_characters:
                raise McpFailure(
                    f"The result has {len(output)} characters, too many for the model's context."
                )
            result: dict[str, Any] = {"output": await self._checked(label, "input", output)}
        except McpFailure as failure:
            result = {"error": (await self._checked_failure(label, failure)).as_error()}
        instruments.MCP_CALLS.labels(server.label, "failed" if "error" in result else "completed").inc()
        return result

    async def _checked(self, label: str, field: str, value: Any) -> Any:
        """Apply the guards, as to this field of a request. Hide the caller's token if it is echoed."""
        try:
            text = dumps(value)
        except TypeError:
            raise McpFailure("The MCP server's answer is nested too deeply.") from None
        if len(token := (self._request.authorization(label) or "").rpartition(" ")[2]) >= SHORTEST_TOKEN:
            value = _without(token, loads(text))
        while True:
            try:
                body = JsonBody({field: value}, len(text))
                fields, hits = await self._guard.check_tool_data(body, self._team, self._model)
            except ApiError as error:
                if not is_retryable(error):
                    raise McpFailure(error.message.replace("The input", "The tool's data")) from None
                await pause_after(error)
            else:
                self.hits += hits
                return fields[field]

    async def _checked_failure(self, label: str, failure: McpFailure) -> McpFailure:
        try:
            failure.message = await self._checked(label, "input", failure.message[:MAX_FAILURE])
        except McpFailure as blocked:
            return blocked
        return failure


async def _check_tools(tools: list[dict[str, Any]], room: int) -> None:
    """Check what a turn would otherwise refuse, so that one server's mistake does not end the response."""
    if len(tools) > room:
        raise McpFailure(f"With this server's tools, the request has over {MAX_TOOLS}. Set `allowed_tools`.")
    if not all(0 < len(tool["name"]) <= MAX_NAME for tool in tools):
        raise McpFailure(f"A tool's name is empty, or has more than {MAX_NAME} characters.")
    offers = [ToolDefinition.of(one["name"], None, one["input_schema"], one["name"], False) for one in tools]
    try:
        ToolConfig(offers).check_sizes()
        for offer in offers:
            await check_schema(offer.function["parameters"], offer.param, enforced=False)
    except ApiError as error:
        raise McpFailure(error.message) from None


def _without(token: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without(token, item) for name, item in value.items()}
    if isinstance(value, list):
        return [_without(token, item) for item in value]
    return value.replace(token, "[authorization]") if isinstance(value, str) else value
