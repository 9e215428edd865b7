"""`/v1/chat/completions`."""

from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from pydantic import Field, model_validator

from tailrace_schemas.api.base import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Body,
    Items,
    JsonSchema,
    LogprobCount,
    Name,
    Reply,
    TokenLimit,
    absent_means,
)
from tailrace_schemas.api.generation import (
    ChoicesGeneration,
    CompletionUsage,
    Effort,
    ModerationOptions,
    ModerationReport,
    PromptLogprobList,
    ThinkingBudget,
    TokenLogprob,
    Verbosity,
)


class FileFields(Body):
    filename: str | None = None
    file_data: str | None = Field(default=None, description="A data: URL, or base 64.")


class ContentPart(FileFields):
    """Text, a text file, an image, or an assistant's `thinking`. Only a tool may send other media."""

    type: str = Field(examples=["text"])
    text: str | None = None
    image_url: Any = Field(default=None, description="A URL, or an object with one as its `url`.")
    file: FileFields | None = Field(default=None, description="The file, in the Chat API's shape.")
    refusal: str | None = None
    thinking: "Content | None" = None


Content: TypeAlias = str | Items[ContentPart | str]


class CalledFunction(Body):
    name: str
    arguments: str | dict[str, Any] | None = None


class ChatToolCall(Body):
    id: str | None = None
    type: Literal["function"] | None = None
    function: CalledFunction

    @model_validator(mode="before")
    @classmethod
    def _custom_as_function(cls, value: Any) -> Any:
        """Convert a custom tool's call to a function call, as the Responses API shows it to the model."""
        match value:
            case {"type": "custom", "custom": {"name": name, "input": text}}:
                return value | {"type": "function", "function": {"name": name, "arguments": {"input": text}}}
        return value


class Function(Body):
    name: Name
    description: str | None = None
    parameters: JsonSchema | None = None
    strict: bool | None = absent_means(False)


class ChatTool(Body):
    type: Literal["function"] = "function"
    function: Function


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Items[ChatToolCall] | None = None
    tool_call_id: str | None = None
    audio: None = Field(default=None, description="Not supported.")
    function_call: CalledFunction | None = Field(default=None, description="Older form of `tool_calls`.")
    tools: Any = Field(default=None, description="In a system or developer message: more tools to offer.")


class FunctionName(Body):
    name: Name


class NamedToolChoice(Body):
    type: Literal["function"]
    function: FunctionName


class AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[Items[NamedToolChoice], Field(max_length=MAX_TOOLS)]


class AllowedToolsChoice(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class Thinking(Body):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: ThinkingBudget | None = Field(default=None, description="Most tokens of reasoning.")

    @property
    def is_on(self) -> bool:
        """Return whether thinking is on. `between_tools` means off, except for short notes between calls."""
        return self.type in ("enabled", "adaptive")


class ChatReasoning(Body):
    """Reasoning options in OpenRouter's format."""

    effort: Effort | None = None
    enabled: bool | None = None
    exclude: bool | None = absent_means(False, "Leaves reasoning out of the answer.")
    max_tokens: ThinkingBudget | None = None


class MoreTools(Body):
    tools: Annotated[Items[ChatTool], Field(max_length=MAX_TOOLS)]


class ChatPrompt(Body):
    """The request fields that determine the prompt."""

    messages: Annotated[Items[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES)]
    tools: Annotated[Items[ChatTool], Field(max_length=MAX_TOOLS)] | None = None
    tool_choice: (
        Literal["none", "auto", "required"]
        | Annotated[NamedToolChoice | AllowedToolsChoice, Field(discriminator="type")]
        | None
    ) = absent_means("auto")
    parallel_tool_calls: bool | None = absent_means(True)
    functions: Annotated[Items[Function], Field(max_length=MAX_TOOLS)] | None = Field(
        default=None, description="Older form of `tools`. The answer then has a `function_call`."
    )
    function_call: Literal["none", "auto"] | FunctionName | None = Field(
        default=None, description="Older form of `tool_choice`."
    )
    reasoning_effort: Effort | None = None
    reasoning: bool | ChatReasoning | None = Field(
        default=None, description="Turns reasoning on or off, or sets it as OpenRouter does."
    )
    enable_thinking: bool | None = None
    thinking: bool | Thinking | None = None
    verbosity: Verbosity | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = absent_means(True)
    continue_final_message: bool | None = absent_means(False)
    add_special_tokens: bool | None = absent_means(False)
    documents: Items[dict[str, Any]] | None = Field(
        default=None, description="Documents for a chat template that takes them."
    )


class ChatRequest(ChoicesGeneration, ChatPrompt):
    max_completion_tokens: TokenLimit | None = None
    max_tokens: TokenLimit | None = Field(default=None, description="Older name of `max_completion_tokens`.")
    logprobs: bool | None = absent_means(False, "Adds the logprob of each token of the answer.")
    top_logprobs: LogprobCount | None = absent_means(0)
    include_reasoning: bool | None = absent_means(True)
    moderation: ModerationOptions | None = None

    refused: ClassVar[dict[str, Any]] = ChoicesGeneration.refused | {
        "audio": None,
        "modalities": ["text"],
        "web_search_options": None,
        "echo": None,
    }


FinishReason: TypeAlias = Literal["stop", "length", "tool_calls", "function_call", "content_filter"]


class AnsweredFunction(Reply):
    name: str
    arguments: str


class AnsweredCall(Reply):
    id: str
    type: Literal["function"]
    function: AnsweredFunction


class AnsweredMessage(Reply):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[AnsweredCall] | None = None
    function_call: AnsweredFunction | None = None


class ChatLogprobs(Reply):
    content: list[TokenLogprob]


class ChatChoice(Reply):
    index: int
    message: AnsweredMessage
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason
    token_ids: list[int] | None = None


class ChatCompletion(Reply):
    id: str
    object: Literal["chat.completion"]
    created: int
    model: str
    system_fingerprint: str | None = Field(default=None, description="The version of the model.")
    choices: list[ChatChoice]
    usage: CompletionUsage
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: PromptLogprobList | None = None
    moderation: ModerationReport | None = None
