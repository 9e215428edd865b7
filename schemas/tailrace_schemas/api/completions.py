"""`/v1/completions`."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from tailrace_schemas.api.base import (
    MAX_CHOICES,
    Items,
    LogprobCount,
    Reply,
    TokenId,
    TokenLimitOrZero,
    absent_means,
)
from tailrace_schemas.api.generation import ChoicesGeneration, CompletionUsage, PromptLogprobList


class CompletionRequest(ChoicesGeneration):
    prompt: (
        str
        | Items[TokenId]
        | Annotated[Items[str], Field(max_length=MAX_CHOICES)]
        | Annotated[Items[Items[TokenId]], Field(max_length=MAX_CHOICES)]
    ) = Field(description="Text or token ids, or a list of either.")
    max_tokens: TokenLimitOrZero | None = Field(
        default=None, description="The token limit. 0 is for use with `echo` or `prompt_logprobs`."
    )
    logprobs: LogprobCount | None = Field(
        default=None, description="Adds each token's logprob, with this many alternatives."
    )
    echo: bool | None = absent_means(False)
    add_special_tokens: bool | None = absent_means(True)

    refused: ClassVar[dict[str, Any]] = ChoicesGeneration.refused | {"suffix": None, "moderation": None}


class CompletionLogprobs(Reply):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(Reply):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: Literal["stop", "length", "content_filter"]
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: PromptLogprobList | None = None


class Completion(Reply):
    id: str
    object: Literal["text_completion"]
    created: int
    model: str
    system_fingerprint: str | None = Field(default=None, description="The version of the model.")
    choices: list[CompletionChoice]
    usage: CompletionUsage
