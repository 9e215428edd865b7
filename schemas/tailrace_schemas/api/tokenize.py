"""`/tokenize`, `/detokenize` and `/tokenizer_info`, as vLLM has them."""

from typing import Any, ClassVar

from pydantic import ConfigDict, Field

from tailrace_schemas.api.base import Body, Items, Name, Reply, TokenId, absent_means
from tailrace_schemas.api.chat import ChatPrompt
from tailrace_schemas.api.descriptions import BODY_FIELDS


class TokenizerRequest(Body):
    # This is also the query of `/tokenizer_info`, where `model` is not a filter.
    model: Name | None = Field(default=None, description=BODY_FIELDS["model"])


class TokenizeText(TokenizerRequest):
    prompt: str = Field(description="The text to turn into token ids.")
    add_special_tokens: bool | None = absent_means(True)
    return_token_strs: bool | None = absent_means(False)


class TokenizeChat(TokenizerRequest, ChatPrompt):
    return_token_strs: bool | None = absent_means(False)

    refused: ClassVar[dict[str, Any]] = {"chat_template": None}


class Tokenized(Reply):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class DetokenizeRequest(TokenizerRequest):
    tokens: Items[TokenId] = Field(description="The token ids to turn into text.")


class Detokenized(Reply):
    prompt: str


class TokenizerInfo(Reply):
    """A tokenizer's properties. Extra fields give the model's special tokens, such as `eos_token`."""

    model_config = ConfigDict(extra="allow")

    tokenizer_class: str
    model_max_length: int
    chat_template: str | None
