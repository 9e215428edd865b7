"""Anthropic's `/v1/messages`."""

from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from pydantic import Field

from tailrace_schemas.api.base import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Body,
    Items,
    JsonSchema,
    Label,
    Name,
    Reply,
    Stop,
    TokenLimitOrZero,
    absent_means,
)
from tailrace_schemas.api.chat import Thinking
from tailrace_schemas.api.generation import Effort, Generation


class MessagesTool(Body):
    """A tool. A `type` other than `custom` names one of Anthropic's own tools, most of which are refused."""

    type: str | None = None
    name: Name | None = None
    description: str | None = None
    input_schema: JsonSchema | None = None
    strict: bool | None = absent_means(False)


class ChangedTool(Body):
    """A tool that is added or removed in mid-conversation, by its `name` or with its `definition`."""

    name: Name | None = None
    definition: MessagesTool | None = None


class Source(Body):
    type: str | None = Field(default=None, examples=["text"])
    media_type: str | None = None
    data: str | None = None
    url: str | None = None
    content: "str | Items[Block] | None" = None


class Block(Body):
    """A block: `text`, `image`, `thinking`, `tool_use`, `tool_result`, `search_result` or text `document`."""

    type: str = Field(examples=["text"])
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: "str | Items[Block] | dict[str, Any] | None" = None
    is_error: bool | None = absent_means(False)
    tool_name: str | None = None
    source: Source | str | None = None
    title: str | None = None
    context: str | None = None
    tabs: Items[dict[str, Any]] | None = Field(default=None, description="A `browser_state`'s tabs.")
    tool: ChangedTool | None = Field(default=None, description="The tool that is added or removed.")
    tool_changes: "Items[Block] | None" = Field(default=None, description="A `compaction`'s tool changes.")


class MessagesToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: Name | None = None
    disable_parallel_tool_use: bool | None = absent_means(False)


class MessagesThinking(Thinking):
    display: str | None = Field(default=None, description="`omitted` leaves the thinking out of the answer.")


class OutputFormat(Body):
    type: Literal["json_schema"]
    schema_: JsonSchema = Field(alias="schema")


class OutputConfig(Body):
    effort: Effort | None = None
    format: OutputFormat | None = None


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Block] | None = Field(default=None, description="Required, except in a system turn.")
    output_config: OutputConfig | None = Field(default=None, description="In system turns, sets the effort.")
    clear_at: Literal["next_user_message", "never"] | None = absent_means("never", "For system turns only.")


class Metadata(Body):
    user_id: Label | None = None


class CountTokensRequest(Body):
    model: Name | None = None
    messages: Annotated[Items[Turn], Field(min_length=1, max_length=MAX_MESSAGES)]
    system: str | Items[Block] | None = None
    tools: Annotated[Items[MessagesTool], Field(max_length=MAX_TOOLS)] | None = None
    tool_choice: MessagesToolChoice | None = None
    thinking: MessagesThinking | None = None
    output_config: OutputConfig | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class MessagesRequest(Generation, CountTokensRequest):
    max_tokens: TokenLimitOrZero | None = Field(
        default=None, description="The most tokens to write. With 0, the engine only reads the prompt."
    )
    stop_sequences: Stop | None = None
    output_format: OutputFormat | None = Field(
        default=None, description="Older name of `output_config.format`."
    )
    metadata: Metadata | None = Field(default=None, description="`user_id` is another name for `user`.")

    refused: ClassVar[dict[str, Any]] = (
        Generation.refused
        | {"moderation": None}
        | dict.fromkeys(["mcp_servers", "container", "compaction", "thread"])
    )


StopReason: TypeAlias = Literal[
    "end_turn", "max_tokens", "stop_sequence", "tool_use", "refusal", "model_context_window_exceeded"
]


class TextBlock(Reply):
    type: Literal["text"]
    text: str


class ThinkingBlock(Reply):
    type: Literal["thinking"]
    thinking: str
    signature: str


class ToolUseBlock(Reply):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class MessageUsage(Reply):
    input_tokens: int = Field(description="Prompt tokens that were not read from the cache.")
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int


class Message(Reply):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[TextBlock | ThinkingBlock | ToolUseBlock]
    stop_reason: StopReason
    stop_sequence: str | None
    usage: MessageUsage


class TokenCount(Reply):
    input_tokens: int
