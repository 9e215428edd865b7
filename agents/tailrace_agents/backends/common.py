"""Helpers that the back ends share."""

import asyncio
import concurrent.futures
import functools
import math
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from tokenizers import Tokenizer

from tailrace_agents.backends.base import Refusal, Reporter, RunningChoice
from tailrace_schemas.records.job import Pooling
from tailrace_schemas.records.model_card import ModelCard, Pooler, too_long
from tailrace_schemas.records.tokens import Failure, PromptRow, TokenLogprobs

T = TypeVar("T")

# JSON has no minus infinity; this is OpenAI's stand-in.
LOWEST_LOGPROB = -9999.0
_PREPARING_CHECK_SECONDS = 0.25
# Threads that use less of a core than this are only waiting.
_LEAST_CPU_SHARE = 0.01


async def in_thread(work: Callable[[], T]) -> T:
    """Run slow work, such as loading, in a daemon thread. `asyncio.to_thread` would delay an exit."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="load", daemon=True).start()
    return await asyncio.wrap_future(future)


async def watch_preparation(running: Mapping[RunningChoice, object | None], reporter: Reporter) -> None:
    """Report progress while other threads prepare choices, as by scaling images, and the model is idle.

    `running` has None for each choice that is being prepared. Once the model has a choice, only the model's
    own progress counts, so new requests cannot hide a hang.
    """
    before = 0.0
    while True:
        await asyncio.sleep(_PREPARING_CHECK_SECONDS)
        used = time.process_time() - time.thread_time()
        is_working = used - before > _LEAST_CPU_SHARE * _PREPARING_CHECK_SECONDS
        if is_working and running and not any(running.values()):
            reporter.progress()
        before = used


def tokenizer_of(card: ModelCard) -> Tokenizer:
    """Return the card's tokenizer. The first call blocks."""
    return _read_tokenizer(card.tokenizer_json)


_read_tokenizer = functools.lru_cache(1)(Tokenizer.from_str)


def check(generations: list[RunningChoice], card: ModelCard) -> None:
    """Refuse jobs that no model can run. An id outside the vocabulary would crash a whole GPU batch."""
    job = generations[0].job
    sampling = job.sampling
    for generation in generations:
        if not generation.prompt:
            raise Refusal("The prompt is empty.", "prompt")
        check_length(len(generation.prompt) + len(generation.generated), card)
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


def check_length(length: int, card: ModelCard) -> None:
    most = card.max_model_len if card.pooler else card.max_model_len - 1
    if length > most:
        raise Refusal(too_long(length, most, card), "prompt", code="context_length_exceeded")


def tokens_left(generation: RunningChoice, card: ModelCard) -> int:
    limit = min(generation.job.sampling.max_tokens, card.max_model_len - len(generation.prompt))
    return limit - len(generation.generated)


def stop_ids(generation: RunningChoice, card: ModelCard) -> list[int]:
    sampling = generation.job.sampling
    return sorted({*sampling.stop_token_ids, *(() if sampling.ignore_eos else card.eos_token_ids)})


def bad_word_spellings(word: str, card: ModelCard) -> list[list[int]]:
    """Return the word's tokens at the start of a text, and after a space. This blocks."""
    tokenizer = tokenizer_of(card)
    bare, spaced = (
        tokenizer.encode(lead + word.lstrip(), add_special_tokens=False).ids for lead in ("", " ")
    )
    if not bare:
        raise Refusal("bad_words holds an empty word.", "bad_words")
    return [bare, spaced]


def certain_logprobs(tokens: list[int], alternatives: int) -> list[TokenLogprobs]:
    """Return logprobs of zero, for tokens that no model sampled."""
    return [(0.0, [(token, 0.0)] if alternatives else []) for token in tokens]


def token_logprobs(token: int, seen: dict[int, float], count: int) -> TokenLogprobs:
    """Return the token's logprob and the `count` likeliest tokens. `seen` has the logprobs of both."""
    finite = {each: value if value > LOWEST_LOGPROB else LOWEST_LOGPROB for each, value in seen.items()}
    return finite[token], sorted(finite.items(), key=lambda item: -item[1])[:count]


def prompt_row(token: int, seen: dict[int, tuple[float, int]]) -> PromptRow:
    """Return the prompt's token and then the others by rank. `seen` has each token's logprob and rank."""
    row = [
        (each, value if value > LOWEST_LOGPROB else LOWEST_LOGPROB, rank)
        for each, (value, rank) in seen.items()
    ]
    return sorted(row, key=lambda item: (item[0] != token, item[2]))


def engine_failure(message: str) -> Failure:
    return Failure(code="engine_error", message=message)


def class_probabilities(logits: list[float], pooler: Pooler, pooling: Pooling) -> list[float]:
    """Activate a classifier's logits as transformers' pipeline does.

    Every back end uses this, because vLLM's own choice leaves some models' logits as they are.
    """
    if not pooler.activates or pooling.use_activation is False:
        return logits
    if pooler.is_multi_label:
        # This form of the sigmoid cannot overflow.
        return [(1 + math.tanh(logit / 2)) / 2 for logit in logits]
    highest = max(logits)
    weights = [math.exp(logit - highest) for logit in logits]
    total = sum(weights)
    return [weight / total for weight in weights]
