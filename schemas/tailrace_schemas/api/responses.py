"""`/v1/responses`."""

from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from tailrace_schemas.api.base import (
    MAX_INT32,
    MAX_MESSAGES,
    MAX_TOOLS,
    WHOLE,
    Body,
    Items,
    JsonSchema,
    Label,
    LogprobCount,
    Name,
    Reply,
    TokenLimit,
    absent_means,
    at_most,
)
from tailrace_schemas.api.chat import Content
from tailrace_schemas.api.generation import (
    CachedTokens,
    Effort,
    Generation,
    ModerationOptions,
    ModerationReport,
    ReasoningTokens,
    Verbosity,
)


class Flat(Body):
    """A body that may also come in Chat's shape, with its fields nested under a key named after the type."""

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, value: Any) -> Any:
        if isinstance(value, dict) and isinstance(kind := value.get("type"), str):
            nested = value.get(kind)
            return value | nested | {"type": kind} if isinstance(nested, dict) else value
        return value


class CustomToolFormat(Flat):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class ResponseTool(Flat):
    """A `function`, a `custom` tool or a `namespace` of those. `McpTool` has the fields of the type `mcp`."""

    type: str = Field(examples=["function"])
    name: Name | None = None
    description: str | None = None
    parameters: JsonSchema | None = None
    strict: bool | None = absent_means(False)
    format: CustomToolFormat | None = None
    tools: "Annotated[Items[ResponseTool], Field(max_length=MAX_TOOLS)] | None" = None


class McpToolFilter(Body):
    """Matches the tools for which all of its fields hold."""

    tool_names: Annotated[Items[Name], Field(max_length=MAX_TOOLS)] | None = None
    read_only: bool | None = None


class McpApprovalFilters(Body):
    always: McpToolFilter | None = None
    never: McpToolFilter | None = None


class McpTool(Body):
    """The tools of an MCP server that the operator has listed, by its label or its exact URL."""

    type: Literal["mcp"]
    server_label: Name
    server_url: Label | None = None
    server_description: str | None = None
    allowed_tools: Annotated[Items[Name], Field(max_length=MAX_TOOLS)] | McpToolFilter | None = None
    require_approval: Literal["always", "never"] | McpApprovalFilters | None = absent_means("always")
    authorization: Annotated[str, Field(pattern=r"^[ -~]{0,16384}$")] | None = Field(
        default=None, description="A bearer token for the server."
    )
    headers: Annotated[dict[str, Annotated[str, Field(pattern=r"^[ -~]{0,16384}$")]], at_most(1)] | None = (
        Field(default=None, description="It may have only `Authorization`.")
    )

    refused: ClassVar[dict[str, Any]] = dict.fromkeys(["connector_id", "tunnel_id"])


class ToolName(Flat):
    type: str = Field(examples=["function"])
    name: Name | None = None
    namespace: Name | None = None
    server_label: Name | None = None


class ToolChoice(ToolName):
    """One tool by name, the tools of an MCP server, or `allowed_tools` with `mode` and `tools`."""

    mode: Literal["none", "auto", "required"] | None = None
    tools: Annotated[Items[ToolName], Field(max_length=MAX_TOOLS)] | None = None


class TextFormat(Flat):
    type: Literal["text", "json_object", "json_schema"]
    name: Label | None = None
    description: str | None = None
    schema_: JsonSchema | None = Field(default=None, alias="schema")
    strict: bool | None = None


class TextOptions(Body):
    format: TextFormat | None = None
    verbosity: Verbosity | None = None


class ReasoningOptions(Body):
    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed", "none"] | None = None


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


class ConversationReference(Body):
    id: Label


class ContextManagement(Body):
    type: Literal["compaction"]
    compact_threshold: TokenLimit | None = Field(
        default=None,
        description="A prompt of more tokens is compacted. At most, and by default, 3/4 of the context.",
    )


class ResponseRequest(Generation):
    input: str | Annotated[Items[InputItem], Field(max_length=MAX_MESSAGES)] | None = Field(
        default=None, description="A user's message, or a list of items such as messages, calls and outputs."
    )
    instructions: str | None = None
    previous_response_id: Label | None = None
    conversation: Label | ConversationReference | None = Field(
        default=None, description="Its items come before `input`, and it gains this response's."
    )
    context_management: Annotated[Items[ContextManagement], Field(max_length=1)] | None = Field(
        default=None, description="Has the model summarize a history that has grown too long."
    )
    tools: Annotated[Items[ResponseTool], Field(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["none", "auto", "required"] | ToolChoice | None = absent_means("auto")
    parallel_tool_calls: bool | None = absent_means(True)
    max_tool_calls: Annotated[int, Field(ge=1, le=MAX_INT32), WHOLE] | None = Field(
        default=None, description="The most calls of MCP tools in this response."
    )
    max_output_tokens: TokenLimit | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = Field(
        default=None, description="`effort` says how much the model should reason."
    )
    include: Items[str] | None = None
    top_logprobs: LogprobCount | None = absent_means(0)
    truncation: Literal["auto", "disabled"] | None = absent_means("disabled")
    store: bool | None = absent_means(True)
    background: bool | None = absent_means(False)
    generate: bool | None = absent_means(True, "False is the same as `prompt_cache_options.prewarm`.")
    metadata: Annotated[dict[str, Label], Field(max_length=64), at_most(64)] | None = Field(
        default=None, description="Labels that the response repeats. `user_id` is another name for `user`."
    )
    include_reasoning: bool | None = absent_means(True)
    chat_template_kwargs: dict[str, Any] | None = None
    moderation: ModerationOptions | None = None

    refused: ClassVar[dict[str, Any]] = (
        Generation.refused
        | {"multi_agent": {"enabled": False}}
        | dict.fromkeys(["prompt", "previous_input_messages", "enable_response_messages"])
    )

    @property
    def conversation_id(self) -> str | None:
        return self.conversation.id if isinstance(self.conversation, Body) else self.conversation or None


class SocketMessage(Body):
    """The fields that a WebSocket's message has beside those of a response's body."""

    type: Literal["response.create"] = "response.create"
    stream_id: Name | None = None
    previous_response_id: Label | None = None


class CompactRequest(ResponseRequest):
    """The body of a response. It must name its `model`."""


class Query(Body):
    """Query parameters. Validation is not strict, because all values in a URL are strings."""

    model_config = ConfigDict(strict=False)


class RetrieveQuery(Query):
    stream: bool = False
    starting_after: int = Field(
        default=-1, ge=-1, le=MAX_INT32, description="Skips events up to this `sequence_number`."
    )


class InputItemsQuery(Query):
    limit: int = Field(default=20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"
    after: str = Field(default="", description="The id of the previous page's last item.")


class ListedItem(Reply):
    """A message, reasoning, a call, a call's output or a setting, with the fields that OpenAI gives it."""

    id: str
    type: str


class InputTokensDetails(CachedTokens):
    cache_write_tokens: int


class ResponseUsage(Reply):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens_details: ReasoningTokens


class ResponseError(Reply):
    code: Literal["server_error", "rate_limit_exceeded", "invalid_prompt"]
    message: str


class IncompleteDetails(Reply):
    reason: Literal["max_output_tokens", "content_filter"]


class Response(Reply):
    """A response object. It also echoes the request's options, which are not listed here."""

    id: str
    object: Literal["response"]
    created_at: int
    completed_at: int | None
    model: str
    status: Literal["queued", "in_progress", "completed", "incomplete", "failed", "cancelled"]
    output: list[ListedItem]
    usage: ResponseUsage | None
    error: ResponseError | None
    incomplete_details: IncompleteDetails | None
    moderation: ModerationReport | None = None


class CompactedResponse(Reply):
    id: str
    object: Literal["response.compaction"]
    created_at: int
    output: list[ListedItem] = Field(description="The whole `input` for the next turn to add to.")
    usage: ResponseUsage


class ItemList(Reply):
    object: Literal["list"]
    data: list[ListedItem]
    first_id: str
    last_id: str
    has_more: bool


class InputTokenCount(Reply):
    object: Literal["response.input_tokens"]
    input_tokens: int


class DeletedResponse(Reply):
    id: str
    object: Literal["response"]
    deleted: Literal[True]
