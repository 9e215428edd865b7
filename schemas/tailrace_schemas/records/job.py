"""What an engine is asked to generate, and how the pipeline is to read the result."""

import struct
import sys
from array import array
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import pybase64
from pydantic import Field

from tailrace_schemas.base import Model

TokenIds: TypeAlias = "array[int]"
# These are Pillow's names for the formats.
IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")


def pack_tokens(tokens: TokenIds) -> str:
    """Return base 64 of little-endian 32-bit ids, so that a long prompt needs no Python object per token."""
    if sys.byteorder == "big":
        tokens = array("I", tokens)
        tokens.byteswap()
    return pybase64.b64encode_as_string(tokens)


def unpack_tokens(packed: str) -> TokenIds:
    tokens = array("I", pybase64.b64decode(packed, validate=True))
    if sys.byteorder == "big":
        tokens.byteswap()
    return tokens


def pack_floats(values: Sequence[float]) -> str:
    """Return base 64 of little-endian float32, which is how OpenAI sends an embedding."""
    return pybase64.b64encode_as_string(struct.pack(f"<{len(values)}f", *values))


def unpack_floats(packed: str) -> tuple[float, ...]:
    data = pybase64.b64decode(packed, validate=True)
    return struct.unpack(f"<{len(data) // 4}f", data)


class Tool(Model):
    name: str
    parameters: dict[str, Any] | None = Field(default=None, description="JSON Schema of the arguments.")
    strict: bool = False


class Sampling(Model):
    """Sampling options with vLLM's meanings, after the model's defaults were applied."""

    max_tokens: int = Field(ge=1)
    min_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = Field(default=0, description="0 means no limit.")
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    logit_bias: dict[int, float] = Field(default_factory=dict)
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] = Field(default_factory=list)
    stop_token_ids: list[int] = Field(default_factory=list)
    ignore_eos: bool = False
    logprobs: int | None = Field(default=None, description="Alternatives per token; null for no logprobs.")


class Constraint(Model):
    """What the output must look like. The engine turns it into a grammar in the model's own format."""

    tools: list[Tool] = Field(default_factory=list, description="The only tools that may be called.")
    require_call: bool = Field(default=False, description="The answer is calls and nothing else.")
    parallel_calls: bool = True
    json_schema: dict[str, Any] | None = Field(default=None, description="A schema for a text answer.")
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = Field(default=None, description="Lark or EBNF, as the engine reads it.")
    structural_tag: dict[str, Any] | None = Field(
        default=None, description="The `format` of an xgrammar structural tag."
    )
    chat: bool = Field(default=True, description="False for raw completions: no reasoning, no headers.")
    starts_in_reasoning: bool = False
    may_reason: bool = Field(default=True, description="False where the prompt has closed the reasoning.")

    @property
    def demands(self) -> list[Any]:
        """Return the constraints that are set on the answer's text. More than one is an error."""
        demands = (self.json_schema, self.regex, self.choice, self.grammar, self.structural_tag)
        return [demand for demand in demands if demand is not None]


class ThinkingLimit(Model):
    """A reasoning budget. When it is spent, the engine closes the reasoning for the model."""

    tokens: int = Field(ge=0, description="Most tokens between the reasoning's opener and closer.")
    starts_in_reasoning: list[bool] = Field(description="One flag for each prompt.")
    may_call: bool = Field(default=False, description="Tools are offered.")


class Pooling(Model):
    """Each prompt gives a vector, a score or a number for each label, and no token."""

    dimensions: int | None = Field(default=None, description="The size to which an embedding is cut.")
    use_activation: bool | None = Field(default=None, description="Null uses the model's default.")
    document_starts: list[int] = Field(
        default_factory=list, description="Each pair's first token of type 1, as an index, or its length."
    )
    pairs: list[tuple[str, str]] = Field(
        default_factory=list, description="Each query and document, for a back end that takes only text."
    )


class Image(Model):
    data: str = Field(description="A PNG, JPEG, WebP or GIF file, in base 64.")
    param: str = Field(description="The image's location in the client's request.")


class Job(Model):
    """Choice `i` continues prompt `i // n`."""

    prompts: list[str] = Field(min_length=1, description="Token ids: little-endian uint32, in base 64.")
    n: int = Field(default=1, ge=1)
    sampling: Sampling
    constraint: Constraint | None = None
    thinking: ThinkingLimit | None = None
    engine_options: dict[str, Any] = Field(default_factory=dict)
    priority: int = 0
    cache_salt: str | None = None
    images: list[Image] = Field(
        default_factory=list, description="One image for each placeholder in the job's only prompt, in order."
    )
    prompt_logprobs: int | None = Field(default=None, description="Alternatives for each token of a prompt.")
    stops_after: Literal["measuring", "prompt_logprobs"] | None = Field(
        default=None, description="The last stage of a job that generates no token."
    )
    pooling: Pooling | None = None


class Parsing(Model):
    """The options that determine how tokens become content, reasoning and calls."""

    tool_parser: str | None = None
    reasoning_parser: str | None = None
    starts_in_reasoning: bool = False
    tools: list[Tool] = Field(
        default_factory=list, description="Empty if `tool_choice` is none; call markers are then plain text."
    )
    tool_choice: Literal["auto", "required", "named"] = "auto"
    parallel_tool_calls: bool = True
    earlier_calls: int = Field(default=0, description="Calls in the history, for formats that number them.")
    stop: list[str] = Field(default_factory=list)
    include_stop_str_in_output: bool = False
    min_tokens: int = 0
    stop_token_ids: list[int] = Field(default_factory=list)
    ignore_eos: bool = False
    skip_special_tokens: bool = True
