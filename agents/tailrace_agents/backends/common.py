"""What the back ends with a real model share."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from tailrace_agents.backends.base import Refusal, RunningChoice
from tailrace_schemas.model_card import ModelCard
from tailrace_schemas.tokens import Failure, TokenLogprobs

T = TypeVar("T")

# JSON has no minus infinity; this is OpenAI's stand-in.
LOWEST_LOGPROB = -9999.0


async def in_thread(work: Callable[[], T]) -> T:
    """For loading. Unlike `asyncio.to_thread`, it does not keep an interrupted process from exiting."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="load", daemon=True).start()
    return await asyncio.wrap_future(future)


def check(generations: list[RunningChoice], card: ModelCard) -> None:
    """Refuses what no model can do. An id outside the vocabulary would bring down a whole GPU batch."""
    job = generations[0].job
    sampling = job.sampling
    for generation in generations:
        if not generation.prompt:
            raise Refusal("The prompt is empty.", "prompt")
        if (length := len(generation.prompt) + len(generation.generated)) >= card.max_model_len:
            message = f"The prompt has {length} tokens, which fills the context of {card.max_model_len}."
            raise Refusal(message, "prompt", code="context_length_exceeded")
    prompts = {id(generation.prompt): generation.prompt for generation in generations}
    named: dict[str, Iterable[int]] = {
        "prompt": [max(prompt) for prompt in prompts.values()],
        "logit_bias": sampling.logit_bias,
        "allowed_token_ids": sampling.allowed_token_ids or (),
        "stop_token_ids": sampling.stop_token_ids,
    }
    for param, token_ids in named.items():
        for token in token_ids:
            if not 0 <= token < card.vocab_size:
                raise Refusal(f"Token id {token} is outside the vocabulary of {card.vocab_size}.", param)
    if sampling.allowed_token_ids == []:
        raise Refusal("allowed_token_ids is empty.", "allowed_token_ids")
    if job.constraint and sampling.ignore_eos:
        raise Refusal("ignore_eos cannot go with a grammar, which ends the output.", "ignore_eos")


def tokens_left(generation: RunningChoice, card: ModelCard) -> int:
    limit = min(generation.job.sampling.max_tokens, card.max_model_len - len(generation.prompt))
    return limit - len(generation.generated)


def stop_ids(generation: RunningChoice, card: ModelCard) -> list[int]:
    sampling = generation.job.sampling
    return sorted({*sampling.stop_token_ids, *(() if sampling.ignore_eos else card.eos_token_ids)})


def vllm_sampling(generation: RunningChoice, card: ModelCard) -> dict[str, Any]:
    """The options that `SamplingParams` and vLLM's HTTP API name alike. None is left to a default."""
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
    if job.constraint and any(generation.generated for generation in generations):
        message = "The engine was lost, and vLLM cannot take up a grammar midway. Send the request again."
        raise Refusal(message, status=503, code="engine_lost")
    # These would let a client point the engine's connectors at other hosts.
    for key in ("kv_transfer_params", "ec_transfer_params"):
        if key in job.engine_options:
            raise Refusal(f"engine_options.{key} is not supported.", "engine_options")


def token_logprobs(token: int, seen: dict[int, float], count: int) -> TokenLogprobs:
    """From the logprobs of the sampled token and of the likeliest ones."""
    finite = {each: value if value > LOWEST_LOGPROB else LOWEST_LOGPROB for each, value in seen.items()}
    return finite[token], sorted(finite.items(), key=lambda item: -item[1])[:count]


def engine_failure(message: str) -> Failure:
    return Failure(code="engine_error", message=message)
