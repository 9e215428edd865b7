"""The APIs. Each maps its requests onto an `Order`, and clean events onto its answers. None knows HTTP."""

from tailrace_gateway.api import batches, chat, completions, messages, models, responses, streams, tokenize
from tailrace_gateway.api.chat.renderer import ChatRenderer
from tailrace_gateway.api.common.errors import error_body
from tailrace_gateway.api.completions.renderer import CompletionsRenderer
from tailrace_gateway.api.messages.renderer import MessagesRenderer
from tailrace_gateway.api.responses import create
from tailrace_gateway.api.responses.renderer import ResponsesRenderer
from tailrace_gateway.types import Renderer

_APIS = (chat, completions, responses, messages, streams, models, tokenize, batches)
OPERATIONS = [operation for api in _APIS for operation in api.OPERATIONS]
RENDERERS: dict[str, type[Renderer]] = {
    "chat": ChatRenderer,
    "completions": CompletionsRenderer,
    "responses": ResponsesRenderer,
    "messages": MessagesRenderer,
}
# By path: what turns a body into an order.
PREPARERS = {
    "/v1/chat/completions": chat.prepare,
    "/v1/completions": completions.prepare,
    "/v1/responses": create.prepare,
    "/v1/messages": messages.prepare,
}

__all__ = ["OPERATIONS", "PREPARERS", "RENDERERS", "error_body"]
