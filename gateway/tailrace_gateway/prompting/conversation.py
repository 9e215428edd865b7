"""The input and output types of a `Prompter`."""

from dataclasses import dataclass, field
from typing import Any

from tailrace_schemas.records.job import Image, TokenIds

Message = dict[str, Any]
Tool = dict[str, Any]


@dataclass(slots=True)
class Conversation:
    """A chat to render. Its messages and tools are validated, in OpenAI's format, and never mutated."""

    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    documents: list[dict[str, Any]] | None = None
    # These hints set whichever switches the template has, unless `template_kwargs` sets them.
    reasoning_effort: str | None = None
    thinking: bool | None = None
    verbosity: str | None = None
    # The image marks in the messages are indexes into this list.
    images: list[Image] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: TokenIds
    starts_in_reasoning: bool
    may_reason: bool
    # This counts the tool calls in the history. Kimi's call ids continue from this number.
    earlier_calls: int
    # There is one image for each placeholder among the tokens.
    images: list[Image] = field(default_factory=list)
