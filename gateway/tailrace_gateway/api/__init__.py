"""The HTTP APIs. Each turns its requests into a `GenerationRequest`, and clean events into its responses.

This package does not depend on the HTTP server, so the dispatcher uses it too.
"""

from tailrace_gateway.api.chat.renderer import ChatRenderer
from tailrace_gateway.api.common.counting import CountRenderer
from tailrace_gateway.api.common.errors import error_body
from tailrace_gateway.api.completions.renderer import CompletionsRenderer
from tailrace_gateway.api.messages.renderer import MessagesRenderer
from tailrace_gateway.api.pooling.renderers import (
    ClassifyRenderer,
    EmbeddingsRenderer,
    ModerationsRenderer,
    RerankRenderer,
    ScoreRenderer,
)
from tailrace_gateway.api.responses.renderer import CompactionRenderer, ResponsesRenderer
from tailrace_gateway.types import Renderer

RENDERERS: dict[str, type[Renderer]] = {
    "chat": ChatRenderer,
    "completions": CompletionsRenderer,
    "responses": ResponsesRenderer,
    "compaction": CompactionRenderer,
    "messages": MessagesRenderer,
    "count_tokens": CountRenderer,
    "embeddings": EmbeddingsRenderer,
    "rerank": RerankRenderer,
    "score": ScoreRenderer,
    "classify": ClassifyRenderer,
    "moderations": ModerationsRenderer,
}

__all__ = ["RENDERERS", "error_body"]
