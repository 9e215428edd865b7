"""The types that the APIs, the streams and the transports share."""

from tailrace_gateway.types.caller import Caller
from tailrace_gateway.types.generation import GenerationRequest, Queued
from tailrace_gateway.types.renderer import Renderer, WholeRenderer
from tailrace_gateway.types.served_model import ServedModel

__all__ = ["Caller", "GenerationRequest", "Queued", "Renderer", "ServedModel", "WholeRenderer"]
