"""The APIs. Each maps its requests onto an `Order`, and clean events onto its answers. None knows HTTP."""

from tailrace_gateway.api import (
    batches,
    chat,
    completions,
    messages,
    models,
    pooling,
    responses,
    streams,
    tokenize,
)
from tailrace_gateway.api.chat.renderer import ChatRenderer
from tailrace_gateway.api.common.counting import CountRenderer
from tailrace_gateway.api.common.errors import error_body
from tailrace_gateway.api.completions.renderer import CompletionsRenderer
from tailrace_gateway.api.messages.renderer import MessagesRenderer
from tailrace_gateway.api.pooling.renderers import EmbeddingsRenderer, RerankRenderer, ScoreRenderer
from tailrace_gateway.api.responses import create
from tailrace_gateway.api.responses.renderer import ResponsesRenderer
from tailrace_gateway.types import Renderer

_APIS = (chat, completions, responses, messages, pooling, streams, models, tokenize, batches)
OPERATIONS = [operation for api in _APIS for operation in api.OPERATIONS]
RENDERERS: dict[str, type[Renderer]] = {
    "chat": ChatRenderer,
    "completions": CompletionsRenderer,
    "responses": ResponsesRenderer,
    "messages": MessagesRenderer,
    "count_tokens": CountRenderer,
    "embeddings": EmbeddingsRenderer,
    "rerank": RerankRenderer,
    "score": ScoreRenderer,
}
# By path: what turns a body into an order.
PREPARERS = {
    "/v1/chat/completions": chat.prepare,
    "/v1/completions": completions.prepare,
    "/v1/responses": create.prepare,
    "/v1/messages": messages.prepare,
    "/v1/embeddings": pooling.prepare_embeddings,
    "/v1/rerank": pooling.prepare_rerank,
    "/v1/score": pooling.prepare_score,
}

__all__ = ["OPERATIONS", "PREPARERS", "RENDERERS", "error_body"]
