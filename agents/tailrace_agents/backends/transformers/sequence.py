"""One generation's tokens, and the choice of the next one by vLLM's rules and in vLLM's order."""

import hashlib
import math
import secrets
from collections import Counter
from typing import Any, Literal

import torch
from tokenizers import Tokenizer

from tailrace_agents.backends.base import Refusal, RunningChoice
from tailrace_agents.backends.common import stop_ids, token_logprobs, tokens_left
from tailrace_agents.grammar import Matchers
from tailrace_agents.model_files.folders import first_line
from tailrace_schemas.job import Sampling
from tailrace_schemas.model_card import ModelCard
from tailrace_schemas.tokens import TokenLogprobs

_GREEDY_BELOW = 1e-5
_MAX_LOGPROBS = 20


class Sequences:
    """Checks jobs and makes their sequences. Blocks."""

    def __init__(self, card: ModelCard) -> None:
        self._card = card
        self._tokenizer = Tokenizer.from_str(card.tokenizer_json)
        self._matchers = Matchers(card, self._tokenizer)

    def prepare(self, generations: list[RunningChoice]) -> list["Sequence"]:
        job = generations[0].job
        _check_ranges(job.sampling)
        bad_words = [tokens for word in job.sampling.bad_words for tokens in self._spellings(word)]
        matcher = self._matchers.build(job.constraint) if job.constraint else None
        return [
            Sequence(generation, self._card, bad_words, matcher.deep_copy() if matcher else None)
            for generation in generations
        ]

    def _spellings(self, word: str) -> list[list[int]]:
        """A word at the start of a text, and after a space."""
        bare, spaced = (
            self._tokenizer.encode(prefix + word.lstrip(), add_special_tokens=False).ids
            for prefix in ("", " ")
        )
        if not bare:
            raise Refusal("bad_words holds an empty word.", "bad_words")
        return [bare, spaced]


def _check_ranges(sampling: Sampling) -> None:
    valid = {
        "temperature": 0 <= sampling.temperature < math.inf,
        "top_p": 0 < sampling.top_p <= 1,
        "top_k": sampling.top_k >= -1,
        "min_p": 0 <= sampling.min_p <= 1,
        "repetition_penalty": 0 < sampling.repetition_penalty < math.inf,
        "logprobs": 0 <= (sampling.logprobs or 0) <= _MAX_LOGPROBS,
    }
    for name, is_valid in valid.items():
        if not is_valid:
            raise Refusal(f"{name} is out of range: {getattr(sampling, name)}.", name)


class Sequence:
    def __init__(
        self, generation: RunningChoice, card: ModelCard, bad_words: list[list[int]], matcher: Any
    ) -> None:
        self.generation = generation
        self.tokens = [*generation.prompt, *generation.generated]
        # Set from either thread; the scheduler drops the sequence at its next step.
        self.done = False
        # It was in a batch that failed, and now runs apart.
        self.alone = False
        self._sampling = generation.job.sampling
        self._limit = len(self.tokens) + tokens_left(generation, card)
        self._stops = stop_ids(generation, card)
        self._too_early = sorted({*self._stops, *card.eos_token_ids})
        self._seed = secrets.randbits(64) if generation.seed is None else generation.seed
        self._counts = Counter(generation.generated)
        self._bad_words = bad_words
        self._matcher = matcher
        if matcher and not matcher.consume_tokens(list(generation.generated)):
            raise Refusal("The tokens so far do not fit the grammar.", status=500, code="engine_error")

    def advance(self, logits: Any) -> tuple[int, TokenLogprobs | None, Literal["stop", "length"] | None]:
        scores = logits.clone()
        self._forbid(scores)
        self._penalise(scores)
        token = self._draw(scores)
        self.tokens.append(token)
        self._counts[token] += 1

        logprobs = None
        if (count := self._sampling.logprobs) is not None:
            # The model's own, before any option changed them, as in vLLM.
            raw = logits.log_softmax(-1)
            likeliest = [*raw.topk(count).indices.tolist(), token]
            logprobs = token_logprobs(
                token, dict(zip(likeliest, raw[likeliest].tolist(), strict=True)), count
            )
        if token in self._stops:
            return token, logprobs, "stop"
        if self._matcher:
            self._matcher.consume_token(token)
        return token, logprobs, "length" if len(self.tokens) >= self._limit else None

    @property
    def _written(self) -> int:
        return len(self.tokens) - len(self.generation.prompt)

    def _forbid(self, scores: Any) -> None:
        if self._matcher:
            allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
            if self._matcher.is_error():
                raise Refusal(
                    f"The grammar cannot go on: {first_line(ValueError(self._matcher.get_error()))}."
                )
            scores[len(allowed) :] = -math.inf
            scores[: len(allowed)].masked_fill_(allowed[: len(scores)] == 0, -math.inf)
        if (only := self._sampling.allowed_token_ids) is not None:
            kept = scores[only]
            scores.fill_(-math.inf)
            scores[only] = kept
        for *head, last in self._bad_words:
            if len(head) <= self._written and self.tokens[len(self.tokens) - len(head) :] == head:
                scores[last] = -math.inf
        if self._written < self._sampling.min_tokens:
            ends = scores[self._too_early]
            scores[self._too_early] = -math.inf
            if self._matcher and scores.max() == -math.inf:
                scores[self._too_early] = ends  # A complete grammar leaves nothing else to say.

    def _penalise(self, scores: Any) -> None:
        sampling = self._sampling
        if sampling.logit_bias:
            scores[list(sampling.logit_bias)] += torch.tensor(list(sampling.logit_bias.values()))
        if (penalty := sampling.repetition_penalty) != 1:
            seen = torch.tensor(list(set(self.tokens)))
            scores[seen] = torch.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
        if self._counts and (sampling.frequency_penalty or sampling.presence_penalty):
            counts = torch.tensor(list(self._counts.values()))
            scores[list(self._counts)] -= counts * sampling.frequency_penalty + sampling.presence_penalty

    def _draw(self, scores: Any) -> int:
        sampling = self._sampling
        best = float(scores.max())
        if best == -math.inf:
            raise Refusal("No token is left that the grammar, allowed_token_ids and bad_words all allow.")
        if not math.isfinite(best):
            raise ArithmeticError("the scores are not numbers; another --dtype or a milder penalty may help")
        if sampling.temperature < _GREEDY_BELOW:
            return int(scores.argmax())

        weights = ((scores - best) / sampling.temperature).exp()
        if sampling.min_p:
            weights[weights < sampling.min_p] = 0
        if 0 < sampling.top_k < len(weights):
            weights[weights < weights.topk(sampling.top_k).values[-1]] = 0
        if sampling.top_p < 1:
            left = weights.nonzero()[:, 0]
            ranked, order = weights[left].sort(descending=True)
            beyond = ranked.cumsum(-1) - ranked >= sampling.top_p * ranked.sum()
            beyond[0] = False
            weights[left[order[beyond]]] = 0
        # Seeded per position, so that a later attempt draws what the first would have.
        digest = hashlib.blake2b(f"{self._seed} {self._written}".encode(), digest_size=7).digest()
        generator = torch.Generator().manual_seed(int.from_bytes(digest))
        return int(torch.multinomial(weights, 1, generator=generator))
