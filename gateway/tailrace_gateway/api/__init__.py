"""The HTTP APIs. Each maps its requests onto an `Order`, and clean events onto its answers."""

from tailrace_gateway.api import chat, completions, messages, models, responses, streams, tokenize
from tailrace_gateway.api.chat.renderer import ChatRenderer
from tailrace_gateway.api.common.errors import error_body
from tailrace_gateway.api.completions import CompletionsRenderer
from tailrace_gateway.api.messages.renderer import MessagesRenderer
from tailrace_gateway.api.responses.renderer import ResponsesRenderer
from tailrace_gateway.ports import Renderer
from tailrace_gateway.web.reference import reference_routes

_APIS = (chat, completions, responses, messages, streams, models, tokenize)
OPERATIONS = [operation for api in _APIS for operation in api.OPERATIONS]
ROUTES = [operation.route() for operation in OPERATIONS] + reference_routes(OPERATIONS)
RENDERERS: dict[str, type[Renderer]] = {
    "chat": ChatRenderer,
    "completions": CompletionsRenderer,
    "responses": ResponsesRenderer,
    "messages": MessagesRenderer,
}

__all__ = ["RENDERERS", "ROUTES", "error_body"]
