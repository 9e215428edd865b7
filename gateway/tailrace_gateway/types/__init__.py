"""The types that the APIs, the streams and the transports share."""

from tailrace_gateway.types.caller import Caller
from tailrace_gateway.types.generation import GenerationRequest, ItemPlace, NewTurn, Origin, Queued
from tailrace_gateway.types.renderer import Renderer, WholeRenderer
from tailrace_gateway.types.served_model import ServedModel, Target

__all__ = [
    "Caller",
    "GenerationRequest",
    "ItemPlace",
    "NewTurn",
    "Origin",
    "Queued",
    "Renderer",
    "ServedModel",
    "Target",
    "WholeRenderer",
]
