"""Asks the engine to bound a model's reasoning."""

from tailrace_gateway.api.common.errors import unsupported
from tailrace_gateway.types import GenerationRequest
from tailrace_schemas.api.generation import Generation
from tailrace_schemas.records.heartbeats import THINKING_BUDGET
from tailrace_schemas.records.job import ThinkingLimit


def limit_thinking(
    generation: GenerationRequest,
    options: Generation,
    starts_in_reasoning: list[bool],
    preferred: int | None = None,
) -> None:
    """Enforce `thinking_token_budget` or raise. `preferred` never raises: agents send it to any model."""
    required = options.thinking_token_budget
    tokens = preferred if required is None else required
    if tokens is None or tokens < 0:
        return
    if not generation.model.prompter.reasons:
        if required is not None:
            message = "`thinking_token_budget` needs a model that is served with a reasoning parser."
            raise unsupported("thinking_token_budget", message)
        return
    if tokens < generation.sampling.max_tokens:
        may_call = bool(generation.parsing.tools)
        generation.thinking = ThinkingLimit(
            tokens=tokens, starts_in_reasoning=starts_in_reasoning, may_call=may_call
        )
        (generation.preferred_features if required is None else generation.required_features).append(
            THINKING_BUDGET
        )
