"""Derives what is left of a constraint after some output, for a vLLM that lacks Tailrace's scheduler."""

from tailrace_agents.backends.reasoning import after_closer, after_opener, closers, partial_marker_length
from tailrace_agents.grammar.calls import call_openers
from tailrace_runtime.formats import ReasoningFormat, reasoning_in_force, tool_format
from tailrace_schemas.records.job import Constraint
from tailrace_schemas.records.model_card import ModelCard

# The most characters that `GAP` allows between the reasoning and the answer.
_GAP_CHARS = 2


def remainder(constraint: Constraint, card: ModelCard, output: str) -> Constraint | None:
    """Return the remaining constraint, or None inside an answer or a call, where no grammar can resume."""
    row = reasoning_in_force(card.reasoning_parser, card.tool_parser) if constraint.chat else None
    reasoning = None
    if row and constraint.starts_in_reasoning:
        reasoning = output
    elif row and constraint.may_reason:
        reasoning = after_opener(row, output)
    if row is None or reasoning is None:
        return _answering(constraint) if _is_free_text(constraint, card, output) else None

    answer = after_closer(row, reasoning)
    if answer is None:
        is_closing = any(partial_marker_length(closer, reasoning) for closer in closers(row))
        return None if is_closing else constraint.model_copy(update={"starts_in_reasoning": True})
    if row.frames:
        return _between_messages(constraint, row, reasoning)
    has_not_begun = len(answer) <= _GAP_CHARS and not answer.strip()
    return _answering(constraint) if has_not_begun or _is_free_text(constraint, card, answer) else None


def _answering(constraint: Constraint) -> Constraint:
    return constraint.model_copy(update={"starts_in_reasoning": False, "may_reason": False})


def _between_messages(constraint: Constraint, row: ReasoningFormat, reasoning: str) -> Constraint | None:
    _, closed, rest = reasoning.partition(row.close)
    if closed and not rest:
        return constraint.model_copy(update={"starts_in_reasoning": False, "may_reason": True})
    return _answering(constraint) if closed and rest == row.answer_open else None


def _is_free_text(constraint: Constraint, card: ModelCard, text: str) -> bool:
    """Return whether the text comes before any call, where the grammar only waits for one to open."""
    if constraint.demands or constraint.require_call or not card.tool_parser:
        return False
    row = tool_format(card.tool_parser)
    reasoning = reasoning_in_force(card.reasoning_parser, card.tool_parser)
    if row.bare or (reasoning and reasoning.frames):
        return False
    return not any(opener in text or partial_marker_length(opener, text) for opener in call_openers(row))
