"""Runs, which are responses of several steps, as the database holds them.

A run's events are those of `clean`, and these:

| kind         | payload                       | meaning                                                     |
|--------------|-------------------------------|-------------------------------------------------------------|
| `item`       | an item without its id        | A list of MCP tools, a request for approval, or a summary.  |
| `mcp_call`   | `McpCall`                     | The call may have left for its server.                      |
| `mcp_result` | `output` or `error`           | How that call ended.                                        |
| `listed`     | the label of an MCP server    | Its tools are those of its latest `mcp_list_tools` item.    |
| `turn`       | `TurnEnd`                     | One of the model's streams has ended.                       |
"""

from typing import Any

from pydantic import Field

from tailrace_schemas.base import Model, Record
from tailrace_schemas.records.clean import FinishReason, Usage
from tailrace_schemas.records.tokens import Failure


class RunRequest(Record):
    """What another process needs to go on with a run. It is deleted when the run ends."""

    body: dict[str, Any] = Field(description="The request without its input. It may have MCP credentials.")
    key_id: str | None = None
    user: str | None = None
    x_request_id: str | None = None
    traceparent: str | None = None


class McpCall(Model):
    server_label: str
    name: str
    arguments: str
    approval_request_id: str | None = None


class TurnEnd(Model):
    usage: Usage
    is_summary: bool = False
    calls: list[McpCall] = Field(default=[], description="The MCP calls that are to follow.")
    finish: FinishReason | None = Field(default=None, description="If set, no other turn follows.")
    error: Failure | None = Field(default=None, description="If set, the run fails with it.")
