"""The HTTP APIs. Each maps its requests onto an `Order`, and clean events onto its answers."""

from tailrace_gateway.api import chat, completions, models, tokenize
from tailrace_gateway.api.chat.renderer import ChatRenderer
from tailrace_gateway.api.completions import CompletionsRenderer
from tailrace_gateway.api.errors import error_body
from tailrace_gateway.ports import Renderer

OPERATIONS = [operation for api in (chat, completions, models, tokenize) for operation in api.OPERATIONS]
ROUTES = [operation.route() for operation in OPERATIONS]
RENDERERS: dict[str, type[Renderer]] = {"chat": ChatRenderer, "completions": CompletionsRenderer}

__all__ = ["RENDERERS", "ROUTES", "error_body"]
