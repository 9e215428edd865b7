"""The types that the APIs, the streams and the transports share."""

from tailrace_gateway.types.caller import Caller, IdempotencyKey
from tailrace_gateway.types.generation import (
    ConversationVersion,
    GenerationRequest,
    ItemPlace,
    NewTurn,
    Origin,
    Queued,
)
from tailrace_gateway.types.renderer import Renderer, WholeRenderer
from tailrace_gateway.types.served_model import ServedModel, Target

__all__ = [
    "Caller",
    "ConversationVersion",
    "GenerationRequest",
    "IdempotencyKey",
    "ItemPlace",
    "NewTurn",
    "Origin",
    "Queued",
    "Renderer",
    "ServedModel",
    "Target",
    "WholeRenderer",
]
