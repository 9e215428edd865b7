"""One choice's tokens, and the rules for its next token, which are vLLM's and apply in vLLM's order."""

import math
import secrets
from collections import Counter
from typing import Any, Literal

import torch

from tailrace_agents.backends.base import Refusal, RunningChoice
from tailrace_agents.backends.common import bad_word_spellings, stop_ids, tokenizer_of, tokens_left
from tailrace_agents.backends.transformers.sampler import Draw
from tailrace_agents.backends.transformers.vision import Vision
from tailrace_agents.grammar import Matchers
from tailrace_agents.model_files.folders import first_line
from tailrace_schemas.records.job import Sampling
from tailrace_schemas.records.model_card import ModelCard
from tailrace_schemas.records.tokens import PromptRow


class Sequences:
    """Checks jobs and makes their sequences. Its methods block."""

    def __init__(self, card: ModelCard, vision: Vision | None) -> None:
        self._card, self._vision = card, vision
        self._matchers = Matchers(card, tokenizer_of(card))

    def prepare(self, generations: list[RunningChoice]) -> list["Sequence"]:
        job = generations[0].job
        _check_ranges(job.sampling, self._card)
        bad_words = [
            tokens for word in job.sampling.bad_words for tokens in bad_word_spellings(word, self._card)
        ]
        matcher = self._matchers.build(job.constraint) if job.constraint else None
        images = self._vision.inputs(job, generations[0].prompt) if self._vision and job.images else {}
        return [
            Sequence(generation, self._card, bad_words, matcher.deep_copy() if matcher else None, images)
            for generation in generations
        ]


def _check_ranges(sampling: Sampling, card: ModelCard) -> None:
    valid = {
        "temperature": 0 <= sampling.temperature < math.inf,
        "top_p": 0 < sampling.top_p <= 1,
        "top_k": sampling.top_k >= -1,
        "min_p": 0 <= sampling.min_p <= 1,
        "repetition_penalty": 0 < sampling.repetition_penalty < math.inf,
        "logprobs": 0 <= (sampling.logprobs or 0) <= card.max_logprobs,
    }
    for name, is_valid in valid.items():
        if not is_valid:
            raise Refusal(f"{name} is out of range: {getattr(sampling, name)}.", name)


class Work:
    """A choice, as the model's thread holds it."""

    def __init__(self, generation: RunningChoice) -> None:
        self.generation, self.is_queued = generation, generation.scheduling_class.is_queued
        # Either thread may set this. The scheduler then drops the choice at its next step.
        self.done = False


class Sequence(Work):
    def __init__(
        self,
        generation: RunningChoice,
        card: ModelCard,
        bad_words: list[list[int]],
        matcher: Any,
        images: dict[str, Any],
    ) -> None:
        super().__init__(generation)
        self.images = images
        # This becomes None once the prompt's logprobs have been reported.
        self.prompt_logprobs = generation.prompt_logprobs
        self.prompt_rows: list[PromptRow] = []
        self.tokens = [*generation.prompt, *generation.generated]
        # The greatest length that the sequence can reach.
        self.limit = len(self.tokens) + tokens_left(generation, card)
        # The sequence's count of failed batches, and the length up to which it runs apart after a failure.
        self.failures = self.apart_until = 0
        # A sequence that ran out of memory in a batch of its own waits for all others to end.
        self.needs_all_memory = False
        self._sampling = sampling = generation.job.sampling
        self._stops = stop_ids(generation, card)
        self._end_tokens = sorted({*self._stops, *card.eos_token_ids})
        self._seed = secrets.randbits(64) if generation.seed is None else generation.seed
        self._counts = Counter(generation.generated)
        self._bad_words = bad_words
        self._matcher = matcher
        is_penalised = (
            sampling.repetition_penalty != 1 or sampling.frequency_penalty or sampling.presence_penalty
        )
        is_limited = matcher or bad_words or sampling.allowed_token_ids is not None
        self._has_lasting_rules = bool(is_penalised or is_limited or sampling.logit_bias)
        if matcher and not matcher.consume_tokens(list(generation.generated)):
            raise Refusal("The tokens so far do not fit the grammar.", status=500, code="engine_error")

    @property
    def has_rules(self) -> bool:
        """Whether `adjust` has anything to do."""
        return self._has_lasting_rules or self._written < self._sampling.min_tokens

    def adjust(self, scores: Any) -> None:
        """Apply, in place, all sampling options except those that `draw_tokens` applies."""
        self._forbid(scores)
        self._penalise(scores)

    def next_draw(self) -> Draw:
        return Draw(self._sampling, self._seed, self._written)

    def append(self, token: int) -> Literal["stop", "length"] | None:
        self.tokens.append(token)
        self._counts[token] += 1
        if token in self._stops:
            return "stop"
        if self._matcher:
            self._matcher.consume_token(token)
        return "length" if len(self.tokens) >= self.limit else None

    @property
    def _written(self) -> int:
        return len(self.tokens) - len(self.generation.prompt)

    def _forbid(self, scores: Any) -> None:
        if self._matcher:
            allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
            if self._matcher.is_error():
                reason = first_line(ValueError(self._matcher.get_error()))
                raise Refusal(f"The grammar cannot go on: {reason}.")
            allowed = allowed.to(scores.device)
            scores[len(allowed) :] = -math.inf
            scores[: len(allowed)].masked_fill_(allowed[: len(scores)] == 0, -math.inf)
        if (only := self._sampling.allowed_token_ids) is not None:
            kept = scores[only]
            scores.fill_(-math.inf)
            scores[only] = kept
        completing = [
            last
            for *head, last in self._bad_words
            if len(head) <= self._written and self.tokens[len(self.tokens) - len(head) :] == head
        ]
        if completing:
            scores[completing] = -math.inf
        if self._written < self._sampling.min_tokens:
            ends = scores[self._end_tokens]
            scores[self._end_tokens] = -math.inf
            if self._matcher and scores.max() == -math.inf:
                scores[self._end_tokens] = ends  # A complete grammar allows only end tokens.

    def _penalise(self, scores: Any) -> None:
        sampling = self._sampling
        if sampling.logit_bias:
            scores[list(sampling.logit_bias)] += scores.new_tensor(list(sampling.logit_bias.values()))
        if (penalty := sampling.repetition_penalty) != 1:
            seen = torch.tensor(list(set(self.tokens)), device=scores.device)
            scores[seen] = torch.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
        if self._counts and (sampling.frequency_penalty or sampling.presence_penalty):
            counts = scores.new_tensor(list(self._counts.values()))
            scores[list(self._counts)] -= counts * sampling.frequency_penalty + sampling.presence_penalty
