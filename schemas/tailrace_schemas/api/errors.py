"""The two shapes of an error."""

from typing import Literal

from tailrace_schemas.api.base import Reply


class OpenAiErrorDetail(Reply):
    message: str
    type: str
    param: str | None
    code: str | None


class OpenAiError(Reply):
    error: OpenAiErrorDetail


class AnthropicErrorDetail(Reply):
    type: str
    message: str


class AnthropicError(Reply):
    type: Literal["error"]
    error: AnthropicErrorDetail
