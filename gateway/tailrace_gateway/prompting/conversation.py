"""What the APIs hand to a `Prompter`, and what they get back."""

from dataclasses import dataclass, field
from typing import Any

from tailrace_schemas.records.job import Image, TokenIds

Message = dict[str, Any]
Tool = dict[str, Any]


@dataclass(slots=True)
class Conversation:
    """Messages and tools have the shape of OpenAI's chat API, are validated, and are never changed."""

    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    documents: list[dict[str, Any]] | None = None
    # Hints. They set whatever switches the template has, unless `template_kwargs` does.
    reasoning_effort: str | None = None
    thinking: bool | None = None
    verbosity: str | None = None
    # Those that the marks in the messages stand for, by their numbers.
    images: list[Image] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: TokenIds
    starts_in_reasoning: bool
    may_reason: bool
    # Tool calls in the history: Kimi's call ids count on from here.
    earlier_calls: int
    # One for each placeholder among the tokens.
    images: list[Image] = field(default_factory=list)
