"""What the `vllm` and `upstream` back ends share: translating jobs, and refusing those that crash vLLM."""

import asyncio
import os
from collections.abc import Iterable
from typing import Any

from tailrace_agents.backends.base import Backend, Refusal, Reporter, RunningChoice
from tailrace_agents.backends.common import bad_word_spellings, check, stop_ids, tokens_left
from tailrace_agents.backends.vllm_scheduler import GENERATED_KEY
from tailrace_agents.grammar import StructuralTags
from tailrace_runtime.service.settings import EngineSettings
from tailrace_schemas.records.heartbeats import STRUCTURAL_TAGS
from tailrace_schemas.records.job import Sampling
from tailrace_schemas.records.model_card import ModelCard

# The sizes of the GPU sampler's tables. vLLM accepts a request beyond one, and then its engine core dies.
MAX_ALLOWED_TOKEN_IDS = 1024
MAX_LOGIT_BIASES = 1024
MAX_STOP_TOKEN_IDS = 128
MAX_BAD_WORD_TOKENS = 1024
# With these keys of vLLM's `extra_args`, one client could harm the others.
REFUSED_ENGINE_OPTIONS = (
    # This is the agent's own word to its scheduler.
    GENERATED_KEY,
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


class BaseVllmBackend(Backend):
    features = Backend.features | {STRUCTURAL_TAGS}
    # `start` sets this for a model that generates.
    _tags: StructuralTags
    # Whether vLLM is known to run `vllm_scheduler`, and whether it also runs Model Runner V2.
    _resumes_grammars = _resumes_sampling = False

    def __init__(self, settings: EngineSettings, card: ModelCard, reporter: Reporter) -> None:
        super().__init__(settings, card, reporter)
        self._grammar_seconds: dict[RunningChoice, float] = {}

    def check(self, generations: list[RunningChoice]) -> None:
        check_for_vllm(generations, self.card)

    def can_pause(self, generation: RunningChoice) -> bool:
        job, sampling = generation.job, generation.job.sampling
        if job.constraint and not self._resumes_grammars:
            return False
        # Earlier tokens that stay in the prompt count for none of these options.
        has_penalty = sampling.presence_penalty or sampling.frequency_penalty
        return self._resumes_sampling or not (sampling.seed is not None or has_penalty or sampling.bad_words)

    async def _grammars(self, generations: list[RunningChoice]) -> dict[RunningChoice, dict[str, str]]:
        """Run the checks that block, and return each choice's grammar. Most jobs need no thread."""
        job = generations[0].job

        def prepare() -> dict[RunningChoice, dict[str, str]]:
            _check_bad_words(job.sampling, self.card)
            if not job.constraint:
                return {}
            if self._resumes_grammars:
                return dict.fromkeys(generations, self._tags.build(job.constraint))
            return {one: self._tags.build_rest(job.constraint, one.generated) for one in generations}

        return await asyncio.to_thread(prepare) if job.constraint or job.sampling.bad_words else {}

    def _time_grammars(self, waiting: Iterable[RunningChoice], seconds: float) -> bool:
        """Fail the choices whose grammars have taken too long, and return whether any is being compiled.

        vLLM does not report when a grammar is ready, so compiling would look like a hang. A busy engine may
        just be queueing, so `waiting` must be empty unless vLLM has nothing to run.
        """
        self._grammar_seconds = {
            generation: self._grammar_seconds.get(generation, 0) + seconds
            for generation in waiting
            if generation.job.constraint and generation.position == len(generation.generated)
        }
        for generation, spent in self._grammar_seconds.items():
            if spent > (timeout := self.settings.grammar_timeout):
                self.abort(generation)
                message = f"The grammar is too complex: vLLM did not compile it within {timeout:g} s."
                self.reporter.fail(generation, Refusal(message).failure)
        return bool(self._grammar_seconds)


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


def extra_args(generation: RunningChoice) -> dict[str, Any] | None:
    own = {GENERATED_KEY: len(generation.generated)} if generation.generated else {}
    return generation.job.engine_options | own or None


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
        raise Refusal("vLLM takes no engine_options for a model that generates nothing.", "engine_options")
    _check_engine_options(job.engine_options)


def _check_engine_options(options: dict[str, Any]) -> None:
    for key in REFUSED_ENGINE_OPTIONS:
        if key in options:
            raise Refusal(f"engine_options.{key} is not supported.", "engine_options")
    # DeepSeek-OCR's logits processor makes a set of these in the engine core, where an error is fatal.
    token_ids = options.get("whitelist_token_ids") or []
    if not (isinstance(token_ids, list) and all(isinstance(token, int) for token in token_ids)):
        raise Refusal("engine_options.whitelist_token_ids must be a list of token ids.", "engine_options")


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
