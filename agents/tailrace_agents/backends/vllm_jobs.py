"""Translates jobs for the `vllm` and `upstream` back ends, and refuses jobs that would crash vLLM."""

import os
from collections.abc import Iterable
from typing import Any

from tailrace_agents.backends.base import Refusal, RunningChoice
from tailrace_agents.backends.common import bad_word_spellings, check, stop_ids, tokens_left
from tailrace_agents.grammar import StructuralTags
from tailrace_schemas.records.job import Sampling
from tailrace_schemas.records.model_card import ModelCard
from tailrace_schemas.records.tokens import Failure

# The sizes of the GPU sampler's tables. vLLM accepts a request beyond one, and then its engine core dies.
MAX_ALLOWED_TOKEN_IDS = 1024
MAX_LOGIT_BIASES = 1024
MAX_STOP_TOKEN_IDS = 128
MAX_BAD_WORD_TOKENS = 1024
# With these keys of vLLM's `extra_args`, one client could harm the others.
REFUSED_ENGINE_OPTIONS = (
    # These point the engine's connectors at other hosts.
    "kv_transfer_params",
    "ec_transfer_params",
    # This repeats the events of cached blocks, so routing would still count on them after their eviction.
    "kv_cache_report_mode",
    # Without --diffusion-config, vLLM does not check these against the canvas before its core uses them.
    "diffusion_canvas_length",
    "diffusion_seed_canvas",
    "diffusion_pinned",
)


def vllm_sampling(generation: RunningChoice, card: ModelCard) -> dict[str, Any]:
    """Return the options that `SamplingParams` and vLLM's HTTP API share, leaving none to a default."""
    sampling = generation.job.sampling
    left = tokens_left(generation, card)
    return sampling.model_dump() | {
        "max_tokens": left,
        "min_tokens": min(max(sampling.min_tokens - len(generation.generated), 0), left),
        # A seed plus the choice's number may pass the largest that vLLM takes.
        "seed": None if generation.seed is None else (generation.seed + 2**63) % 2**64 - 2**63,
        "stop_token_ids": stop_ids(generation, card),
        "logit_bias": sampling.logit_bias or None,
    }


def check_for_vllm(generations: list[RunningChoice], card: ModelCard) -> None:
    check(generations, card)
    job = generations[0].job
    sampling = job.sampling
    _check_count(len(sampling.allowed_token_ids or ()), MAX_ALLOWED_TOKEN_IDS, "allowed_token_ids")
    _check_count(len(sampling.logit_bias), MAX_LOGIT_BIASES, "logit_bias")
    if sampling.min_tokens:
        ends = {*sampling.stop_token_ids, *card.eos_token_ids}
        _check_count(
            len(ends), MAX_STOP_TOKEN_IDS, "stop_token_ids", " with min_tokens, the model's own included"
        )
    if job.pooling and job.engine_options:
        raise Refusal("vLLM takes no engine_options for embeddings and scores.", "engine_options")
    _check_engine_options(job.engine_options)


def _check_engine_options(options: dict[str, Any]) -> None:
    for key in REFUSED_ENGINE_OPTIONS:
        if key in options:
            raise Refusal(f"engine_options.{key} is not supported.", "engine_options")
    # DeepSeek-OCR's logits processor makes a set of these in the engine core, where an error is fatal.
    token_ids = options.get("whitelist_token_ids") or []
    if not (isinstance(token_ids, list) and all(isinstance(token, int) for token in token_ids)):
        raise Refusal("engine_options.whitelist_token_ids must be a list of token ids.", "engine_options")


def can_resume_exactly(generation: RunningChoice) -> bool:
    """Return whether vLLM can resume the choice exactly.

    vLLM restarts a grammar and a seed, and applies these penalties and `bad_words` to new tokens only.
    """
    job, sampling = generation.job, generation.job.sampling
    has_penalty = sampling.presence_penalty or sampling.frequency_penalty
    return not (job.constraint or sampling.seed is not None or has_penalty or sampling.bad_words)


def needs_preparing(generations: list[RunningChoice]) -> bool:
    job = generations[0].job
    return bool(job.constraint or job.sampling.bad_words)


def prepare(
    generations: list[RunningChoice], card: ModelCard, tags: StructuralTags
) -> dict[RunningChoice, dict[str, str] | None]:
    """Run the checks that block, and return each choice's grammar."""
    _check_bad_words(generations[0].job.sampling, card)
    return {generation: tags.build_for(generation) for generation in generations}


def _check_bad_words(sampling: Sampling, card: ModelCard) -> None:
    count = 0
    for word in sampling.bad_words:
        bare, spaced = bad_word_spellings(word, card)
        # vLLM keeps the second spelling only in this case.
        count += len(bare) * (2 if len(spaced) == len(bare) and spaced[0] != bare[0] else 1)
    most = int(os.environ.get("VLLM_MAX_BAD_WORDS_TOTAL_TOKENS", MAX_BAD_WORD_TOKENS))
    _check_count(count, most, "bad_words")


def _check_count(count: int, most: int, param: str, when: str = "") -> None:
    if count > most:
        raise Refusal(f"vLLM takes {most} tokens in {param}{when}, and this has {count}.", param)


class GrammarClock:
    """Times the grammars that vLLM compiles while it has nothing to run, which would look like a hang.

    vLLM does not report when a grammar is ready. A busy engine may just be queueing, so no time counts there.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._seconds: dict[RunningChoice, float] = {}
        message = f"The grammar is too complex: vLLM did not compile it within {timeout:g} s."
        self.failure = Failure(code="invalid_request", message=message, status=400)

    def tick(self, waiting: Iterable[RunningChoice], seconds: float) -> list[RunningChoice]:
        """Add `seconds` to each choice that waits for its grammar, and return those that have timed out."""
        self._seconds = {
            generation: self._seconds.get(generation, 0) + seconds
            for generation in waiting
            if generation.job.constraint and generation.position == len(generation.generated)
        }
        return [generation for generation, spent in self._seconds.items() if spent > self._timeout]

    @property
    def is_running(self) -> bool:
        return bool(self._seconds)
