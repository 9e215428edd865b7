"""Limits a choice's reasoning to its budget, on any back end.

When the budget is spent, the agent writes the closer itself, and the back end continues from there.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tokenizers import Tokenizer

from tailrace_agents.backends.reasoning import after_closer, after_opener, partial_marker_length
from tailrace_runtime.formats import ReasoningFormat, reasoning_in_force
from tailrace_schemas.records.job import Job, ThinkingLimit
from tailrace_schemas.records.model_card import ModelCard

# An output with no opener within this many tokens is taken to have no reasoning.
_OPENER_TOKENS = 32
# A character that is incomplete at the end of the budget may take this many more tokens.
_CHARACTER_TOKENS = 3


class Cut(NamedTuple):
    # The number of new tokens that are kept. The closer follows them.
    kept: int
    closer: list[int]


class ThinkingWatch:
    """Collects a choice's tokens, and decodes them only once the thinking budget could be spent."""

    def __init__(
        self,
        limit: ThinkingLimit,
        prompt: int,
        row: ReasoningFormat,
        tokenizer: Tokenizer,
        so_far: Sequence[int],
    ) -> None:
        self._limit, self._row, self._tokenizer = limit, row, tokenizer
        self.tokens = list(so_far)
        # The position after the opener, once it is known.
        self._start = 0 if limit.starts_in_reasoning[prompt] else None
        self.is_over = False

    @classmethod
    def of(
        cls, job: Job, choice: int, card: ModelCard, tokenizer: Tokenizer, so_far: Sequence[int] = ()
    ) -> "ThinkingWatch | None":
        row = reasoning_in_force(card.reasoning_parser, card.tool_parser)
        return cls(job.thinking, choice // job.n, row, tokenizer, so_far) if job.thinking and row else None

    def take(self, new: list[int]) -> Cut | None:
        """Add tokens, and return a cut if one exceeds the budget. Reasoning that ends in time is not cut."""
        before = len(self.tokens)
        self.tokens += new
        if len(self.tokens) <= self._limit.tokens:
            return None
        if self._start is None:
            self._start = self._find_start()
        if self._start is None:
            self.is_over = len(self.tokens) >= _OPENER_TOKENS
            return None
        end = max(self._start + self._limit.tokens, before)
        latest = self._start + self._limit.tokens + _CHARACTER_TOKENS
        while end < min(len(self.tokens), latest) and self._text(self._start, end).endswith("\ufffd"):
            end += 1
        if len(self.tokens) <= end:
            return None
        self.is_over = True
        reasoning = self._text(self._start, end)
        if after_closer(self._row, reasoning) is not None:
            return None
        del self.tokens[end:]
        return Cut(end - before, self._closer(reasoning))

    def _find_start(self) -> int | None:
        counts = range(1, min(len(self.tokens), _OPENER_TOKENS) + 1)
        return next(
            (count for count in counts if after_opener(self._row, self._text(0, count)) is not None), None
        )

    def _closer(self, reasoning: str) -> list[int]:
        """Return the closer's tokens, without any part of the closer that the model has just written."""
        padded, bare = self._row.close, self._row.close.lstrip()
        begun = partial_marker_length(bare, reasoning)
        text = bare[begun:] if begun else padded[partial_marker_length(padded, reasoning) :]
        if self._row.frames and not self._limit.may_call:
            # Without this, the next message could be reasoning again.
            text += self._row.answer_open
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def _text(self, start: int, end: int) -> str:
        return str(self._tokenizer.decode(self.tokens[start:end], skip_special_tokens=False))
