"""Asks the engine to bound a model's reasoning."""

from tailrace_gateway.api.common.errors import unsupported
from tailrace_gateway.types import Order
from tailrace_schemas.api.generation import Generation
from tailrace_schemas.heartbeats import THINKING_BUDGET
from tailrace_schemas.job import ThinkingLimit


def limit_thinking(
    order: Order, options: Generation, starts_in_reasoning: list[bool], wished: int | None = None
) -> None:
    """`thinking_token_budget` is obeyed or refused. `wished` is never refused: agents send it blindly."""
    demanded = options.thinking_token_budget
    tokens = wished if demanded is None else demanded
    if tokens is None or tokens < 0:
        return
    if not order.model.prompter.reasons:
        if demanded is not None:
            message = "`thinking_token_budget` needs a model that is served with a reasoning parser."
            raise unsupported("thinking_token_budget", message)
        return
    if tokens < order.sampling.max_tokens:
        may_call = bool(order.parsing.tools)
        order.thinking = ThinkingLimit(
            tokens=tokens, starts_in_reasoning=starts_in_reasoning, may_call=may_call
        )
        (order.wishes if demanded is None else order.needs).append(THINKING_BUDGET)
