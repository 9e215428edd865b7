"""The error bodies of OpenAI's and Anthropic's APIs."""

from typing import Literal

from pydantic import Field

from tailrace_schemas.api.base import Reply


class ErrorDetail(Reply):
    stream_id: str | None = Field(
        default=None, description="The id for the console and `tailrace record`, if a stream was started."
    )


class OpenAiErrorDetail(ErrorDetail):
    message: str
    type: str
    param: str | None
    code: str | None


class OpenAiError(Reply):
    error: OpenAiErrorDetail


class AnthropicErrorDetail(ErrorDetail):
    type: str
    message: str


class AnthropicError(Reply):
    type: Literal["error"]
    error: AnthropicErrorDetail
