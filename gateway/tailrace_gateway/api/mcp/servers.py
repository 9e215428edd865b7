"""The MCP servers that the operator has listed. No other is ever contacted."""

import asyncio
import importlib
import logging
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, HttpUrl, ValidationError, field_validator

from tailrace_gateway import instruments
from tailrace_gateway.api.common.errors import invalid, quoted
from tailrace_gateway.limits.reloading import FileWatch
from tailrace_runtime.encoding.text import read_toml
from tailrace_runtime.errors import UserError
from tailrace_schemas.api.response_options import McpTool

log = logging.getLogger("tailrace.gateway")
_PATTERNS_IN_WORDS = {
    "url": "It must begin with http:// or https://, and have no spaces",
    "headers": "A name must be letters, digits, - and _, and a value plain ASCII with no space at its ends",
}
_HeaderName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")]
_HeaderValue = Annotated[str, Field(pattern=r"^[!-~]([ -~]*[!-~])?$")]


class McpServer(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, hide_input_in_errors=True)

    label: str
    url: str = Field(pattern=r"^(?i:https?)://[^/\s]+(/\S*)?$")
    headers: dict[_HeaderName, _HeaderValue] = {}
    teams: list[str] | None = None
    timeout: float = Field(default=60, gt=0, le=3600)

    @field_validator("url")
    @classmethod
    def _has_host_and_port(cls, url: str) -> str:
        HttpUrl(url)
        return url


class McpServers:
    def __init__(self, path: Path | None) -> None:
        """Raise `UserError` for a bad file."""
        self._path = path
        self.watch = FileWatch(path, instruments.BAD_MCP_SERVERS_FILE, "Keeping the old MCP servers")
        self._servers = read_servers(path) if path else {}
        if path:
            # The MCP library takes a second to import, which neither a stream nor most processes should pay.
            importlib.import_module("tailrace_gateway.api.mcp.client")

    async def reload(self) -> None:
        assert self._path is not None
        self._servers = await asyncio.to_thread(read_servers, self._path)
        log.info("Read %d MCP servers from %s", len(self._servers), self._path)

    def find(self, tool: McpTool, team: str | None, param: str) -> McpServer:
        """Return the server with the tool's URL, or else with its label, or raise `ApiError`."""
        allowed = [one for one in self._servers.values() if one.teams is None or team in one.teams]
        labelled = [one for one in allowed if one.label == tool.server_label]
        for server in (*labelled, *(allowed if tool.server_url else ())):
            if tool.server_url in (None, "", server.url):
                return server
        field, value = (
            ("server_url", tool.server_url) if tool.server_url else ("server_label", tool.server_label)
        )
        labels = ", ".join(quoted(one.label) for one in allowed[:20]) or "none"
        message = (
            f"The operator has not listed the MCP server {quoted(value.partition('?')[0])} for this team, "
            f"in --mcp-servers-file. Its labels there: {labels}."
        )
        raise invalid(f"{param}.{field}", message, "mcp_server_not_allowed")


def read_servers(path: Path) -> dict[str, McpServer]:
    servers = {}
    for label, table in read_toml(path).items():
        if not isinstance(table, dict):
            raise UserError(f"{path}: {label}: put each server's fields under a heading, as in [wiki].")
        try:
            servers[label] = McpServer.model_validate(table | {"label": label})
        except ValidationError as error:
            problem = error.errors()[0]
            field, is_pattern = str(problem["loc"][0]), problem["type"] == "string_pattern_mismatch"
            reason = _PATTERNS_IN_WORDS[field] if is_pattern else problem["msg"]
            raise UserError(f"{path}: {label}.{field}: {reason}.") from None
    return servers
