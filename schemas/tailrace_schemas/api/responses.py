"""`/v1/responses`."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field

from tailrace_schemas.api.base import (
    MAX_INT32,
    MAX_MESSAGES,
    MAX_TOOLS,
    WHOLE,
    Body,
    Items,
    Label,
    LogprobCount,
    Name,
    Reply,
    TokenLimit,
    absent_means,
    at_most,
)
from tailrace_schemas.api.generation import (
    CachedTokens,
    Generation,
    ModerationOptions,
    ModerationReport,
    ReasoningTokens,
)
from tailrace_schemas.api.response_items import InputItem
from tailrace_schemas.api.response_options import ReasoningOptions, ResponseTool, TextOptions, ToolChoice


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
