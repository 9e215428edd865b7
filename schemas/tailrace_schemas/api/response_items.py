"""The items of a response's input, and of a conversation."""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BeforeValidator, Field

from tailrace_schemas.api.base import (
    MAX_TOOLS,
    Body,
    Items,
    Label,
)
from tailrace_schemas.api.chat import Content
from tailrace_schemas.api.response_options import ReasoningOptions, ResponseTool, TextOptions


class Item(Body):
    id: Label | None = None


class MessageItem(Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content
    phase: Literal["commentary", "final_answer"] | None = None


class ReasoningItem(Item):
    type: Literal["reasoning"]
    summary: Content | None = None
    content: Content | None = None


class CallItem(Item):
    call_id: str
    name: str
    namespace: str | None = None


class FunctionCallItem(CallItem):
    type: Literal["function_call"]
    arguments: str | None = None


class CustomCallItem(CallItem):
    type: Literal["custom_tool_call"]
    input: str


class CallOutputItem(Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    output: Content


class ItemReference(Body):
    """An item of a stored response."""

    type: Literal["item_reference"] = "item_reference"
    id: Label


class AdditionalTools(Item):
    type: Literal["additional_tools", "tool_search_output"]
    tools: Annotated[Items[ResponseTool], Field(max_length=MAX_TOOLS)]
    call_id: str | None = None
    execution: Literal["server", "client"] | None = None


class ConfigurationUpdate(Item):
    """Sets `reasoning.effort` or `text.format` for the rest of the conversation."""

    type: Literal["configuration_update"]
    reasoning: ReasoningOptions | None = None
    text: TextOptions | None = None
    tools: None = Field(default=None, description="Not supported.")


class AgentMessage(Item):
    """A message from another agent. The model reads it as a user's message."""

    type: Literal["agent_message"]
    author: Label | None = None
    content: Content


class TimeReminder(Item):
    type: Literal["current_time_reminder"]
    current_time: Label


class CompactionItem(Item):
    """An encrypted summary of earlier turns. One from another provider becomes a note."""

    type: Literal["compaction"]
    encrypted_content: str | None = None


class CompactionTrigger(Item):
    """Asks for one `compaction` item in place of an answer."""

    type: Literal["compaction_trigger"]


class McpListedTool(Body):
    name: str
    description: str | None = None
    input_schema: Any = None
    annotations: Any = None


class McpListItem(Item):
    type: Literal["mcp_list_tools"]
    server_label: str = ""
    tools: Items[McpListedTool] = Field(default=[])
    error: str | None = None


class McpCallItem(Item):
    """A call of an MCP tool with its result, or a call that waits for approval."""

    type: Literal["mcp_call", "mcp_approval_request"]
    server_label: str = ""
    name: str = ""
    arguments: str = ""
    approval_request_id: Label | None = None
    output: str | None = None
    error: str | dict[str, Any] | None = None


class McpApprovalItem(Item):
    type: Literal["mcp_approval_response"]
    approval_request_id: Label = ""
    approve: bool = False
    reason: str | None = None


class HostedItem(Item):
    """A call or result of one of OpenAI's hosted tools. It is left out of the prompt."""

    type: Literal[
        "web_search_call",
        "file_search_call",
        "code_interpreter_call",
        "image_generation_call",
        "tool_search_call",
        "computer_call",
        "computer_call_output",
        "local_shell_call",
        "local_shell_call_output",
        "shell_call",
        "shell_call_output",
        "apply_patch_call",
        "apply_patch_call_output",
        "clock_call",
        "clock_call_output",
        "video_metadata_call",
        "video_metadata_call_output",
        "video_read_call",
        "video_read_call_output",
        "multi_agent_call",
        "multi_agent_call_output",
        "program",
        "program_output",
        "reasoning_deadline",
    ]


def _typed(item: Any) -> Any:
    if not isinstance(item, dict) or item.get("type") is not None:
        return item
    return item | {"type": "item_reference" if item.keys() <= {"id", "type"} else "message"}


InputItem: TypeAlias = Annotated[
    MessageItem
    | ReasoningItem
    | FunctionCallItem
    | CustomCallItem
    | CallOutputItem
    | ItemReference
    | AdditionalTools
    | ConfigurationUpdate
    | AgentMessage
    | TimeReminder
    | CompactionItem
    | CompactionTrigger
    | McpListItem
    | McpCallItem
    | McpApprovalItem
    | HostedItem,
    Field(discriminator="type"),
    BeforeValidator(_typed),
]
