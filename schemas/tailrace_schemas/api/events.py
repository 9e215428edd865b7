"""The `data` of each API's server-sent events."""

from typing import Any, Literal

from pydantic import Field

from tailrace_schemas.api.base import Reply
from tailrace_schemas.api.chat import ChatLogprobs, FinishReason
from tailrace_schemas.api.completions import CompletionLogprobs
from tailrace_schemas.api.errors import AnthropicError, OpenAiError
from tailrace_schemas.api.generation import (
    CompletionUsage,
    ModerationReport,
    TokenLogprob,
    UsageSoFar,
)
from tailrace_schemas.api.messages import (
    Message,
    MessageUsage,
    StopReason,
    TextBlock,
    ThinkingBlock,
    ToolUseBlock,
)
from tailrace_schemas.api.responses import ListedItem, Response


class FunctionDelta(Reply):
    name: str | None = Field(default=None, description="Only in a call's first chunk.")
    arguments: str


class CallDelta(Reply):
    index: int
    id: str | None = None
    type: Literal["function"] | None = None
    function: FunctionDelta


class ChatDelta(Reply):
    role: Literal["assistant"] | None = None
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[CallDelta] | None = None
    function_call: FunctionDelta | None = None


class ChatChunkChoice(Reply):
    index: int
    delta: ChatDelta
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason | None
    token_ids: list[int] | None = None


class Chunk(Reply):
    id: str
    created: int
    model: str
    system_fingerprint: str | None = Field(default=None, description="The version of the model.")
    usage: CompletionUsage | UsageSoFar | None = Field(
        default=None,
        description="In the last chunk with `include_usage`; in all with `continuous_usage_stats`.",
    )


class ChatChunk(Chunk):
    """The stream ends with `data: [DONE]`."""

    object: Literal["chat.completion.chunk"]
    moderation: ModerationReport | None = Field(default=None, description="In a last chunk without choices.")
    choices: list[ChatChunkChoice]
    prompt_token_ids: list[int] | None = Field(default=None, description="Only in the first chunk.")


class CompletionChunkChoice(Reply):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: Literal["stop", "length", "content_filter"] | None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = Field(default=None, description="Only in a choice's first chunk.")


class CompletionChunk(Chunk):
    """The stream ends with `data: [DONE]`."""

    object: Literal["text_completion"]
    choices: list[CompletionChunkChoice]


class NumberedEvent(Reply):
    sequence_number: int


class ResponseStateEvent(NumberedEvent):
    """The stream ends with `completed`, `incomplete` or `failed`."""

    type: Literal[
        "response.created",
        "response.queued",
        "response.in_progress",
        "response.completed",
        "response.incomplete",
        "response.failed",
    ]
    response: Response


class ResponseItemEvent(NumberedEvent):
    type: Literal["response.output_item.added", "response.output_item.done"]
    output_index: int
    item: ListedItem


class WithinItem(NumberedEvent):
    item_id: str
    output_index: int
    content_index: int | None = Field(default=None, description="Set for a message item.")
    summary_index: int | None = Field(default=None, description="Set for a reasoning item.")


class ResponseMcpEvent(WithinItem):
    type: Literal[
        "response.mcp_list_tools.in_progress",
        "response.mcp_list_tools.completed",
        "response.mcp_list_tools.failed",
        "response.mcp_call.in_progress",
        "response.mcp_call.completed",
        "response.mcp_call.failed",
    ]


class ResponsePartEvent(WithinItem):
    type: Literal[
        "response.content_part.added",
        "response.content_part.done",
        "response.reasoning_summary_part.added",
        "response.reasoning_summary_part.done",
    ]
    part: dict[str, Any]


class ResponseDeltaEvent(WithinItem):
    type: Literal[
        "response.output_text.delta",
        "response.reasoning_summary_text.delta",
        "response.function_call_arguments.delta",
        "response.custom_tool_call_input.delta",
        "response.mcp_call_arguments.delta",
    ]
    delta: str
    logprobs: list[TokenLogprob] | None = None


class ResponseDoneEvent(WithinItem):
    """This event repeats the joined deltas, as `text`, `arguments` or `input`."""

    type: Literal[
        "response.output_text.done",
        "response.reasoning_summary_text.done",
        "response.function_call_arguments.done",
        "response.custom_tool_call_input.done",
        "response.mcp_call_arguments.done",
    ]
    text: str | None = None
    arguments: str | None = None
    input: str | None = None
    name: str | None = None
    logprobs: list[TokenLogprob] | None = None


class StartedMessage(Message):
    stop_reason: None  # type: ignore[assignment]


class MessageStartEvent(Reply):
    type: Literal["message_start"]
    message: StartedMessage


class BlockStartEvent(Reply):
    type: Literal["content_block_start"]
    index: int
    content_block: TextBlock | ThinkingBlock | ToolUseBlock


class BlockDelta(Reply):
    type: Literal["text_delta", "thinking_delta", "signature_delta", "input_json_delta"]
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    partial_json: str | None = None


class BlockDeltaEvent(Reply):
    type: Literal["content_block_delta"]
    index: int
    delta: BlockDelta


class BlockStopEvent(Reply):
    type: Literal["content_block_stop"]
    index: int


class MessageStop(Reply):
    stop_reason: StopReason
    stop_sequence: str | None


class MessageDeltaEvent(Reply):
    type: Literal["message_delta"]
    delta: MessageStop
    usage: MessageUsage


class BareMessageEvent(Reply):
    """The stream ends with `message_stop`, or with an error."""

    type: Literal["ping", "message_stop"]


CHAT_EVENTS = (ChatChunk, OpenAiError)
COMPLETION_EVENTS = (CompletionChunk, OpenAiError)
RESPONSE_EVENTS = (
    ResponseStateEvent,
    ResponseItemEvent,
    ResponseMcpEvent,
    ResponsePartEvent,
    ResponseDeltaEvent,
    ResponseDoneEvent,
)
MESSAGE_EVENTS = (
    MessageStartEvent,
    BlockStartEvent,
    BlockDeltaEvent,
    BlockStopEvent,
    MessageDeltaEvent,
    BareMessageEvent,
    AnthropicError,
)
ANY_EVENTS = (CompletionChunk, *CHAT_EVENTS, *RESPONSE_EVENTS, *MESSAGE_EVENTS)
