"""The price that a stream keeps from its start."""

from collections.abc import Mapping

from tailrace_schemas.base import Model


class Price(Model):
    """Each price is for a million tokens."""

    input: float
    cached_input: float
    output: float

    def cost(self, usage: Mapping[str, int]) -> float:
        cached = usage.get("cached_tokens", 0)
        prompt = (usage.get("prompt_tokens", 0) - cached) * self.input + cached * self.cached_input
        return round((prompt + usage.get("completion_tokens", 0) * self.output) / 1_000_000, 12)
