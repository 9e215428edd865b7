"""Fits a request's prompts and sampling options to its model."""

from collections.abc import Collection

from tailrace_gateway.api.common.errors import invalid, quoted
from tailrace_schemas.api.generation import Generation
from tailrace_schemas.records.job import Sampling, TokenIds
from tailrace_schemas.records.model_card import ModelCard, too_long

_MAX_BIAS = 100.0
_COPIED = (
    "min_tokens",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "seed",
    "allowed_token_ids",
    "bad_words",
    "stop_token_ids",
    "ignore_eos",
)


def is_token_ids(sent: object) -> bool:
    """Return whether a `prompt` or an `input` is token ids, or lists of them. It need not be valid."""
    return isinstance(sent, list) and bool(sent) and not isinstance(sent[0], str | dict)


def check_token_ids(ids: Collection[int], card: ModelCard, param: str) -> None:
    if ids and (largest := max(ids)) >= card.vocab_size:
        raise invalid(
            param, f"Token id {largest} in `{param}` is outside the vocabulary of {card.vocab_size} tokens."
        )


def fit_prompt(
    tokens: TokenIds, options: Generation, limit: int | None, card: ModelCard, param: str
) -> TokenIds:
    """Truncate the prompt if requested, and check that it leaves room for an answer."""
    if (keep := options.truncate_prompt_tokens) is not None:
        if keep == 0:
            raise invalid("truncate_prompt_tokens", "`truncate_prompt_tokens` must be positive, or -1.")
        if keep == -1:
            keep = max(1, card.max_model_len - (limit or 1))
        tokens = tokens[:keep] if options.truncation_side == "right" else tokens[-keep:]
    if not tokens:
        raise invalid(param, "The prompt has no tokens.")
    if len(tokens) >= card.max_model_len:
        raise invalid(param, too_long(len(tokens), card.max_model_len - 1, card), "context_length_exceeded")
    return tokens


def sampling_for(
    options: Generation, limit: int | None, logprobs: int | None, card: ModelCard, prompt_length: int
) -> Sampling:
    values = dict(card.sampling_defaults)
    for name in _COPIED:
        if (value := getattr(options, name)) is not None:
            values[name] = value
    tokens_left = card.max_model_len - prompt_length
    values["max_tokens"] = min(
        limit or values.get("max_tokens") or tokens_left, card.max_tokens_ceiling or tokens_left, tokens_left
    )
    values["logprobs"] = logprobs
    if options.logit_bias:
        values["logit_bias"] = {
            _token_id(key): min(max(bias, -_MAX_BIAS), _MAX_BIAS) for key, bias in options.logit_bias.items()
        }
    sampling = Sampling(**values)

    if sampling.min_tokens > sampling.max_tokens:
        raise invalid(
            "min_tokens",
            f"`min_tokens` is {sampling.min_tokens}, but only {sampling.max_tokens} may be written.",
        )
    check_token_ids(sampling.logit_bias, card, "logit_bias")
    check_token_ids(sampling.stop_token_ids, card, "stop_token_ids")
    check_token_ids(sampling.allowed_token_ids or (), card, "allowed_token_ids")
    if not all(word.strip() for word in sampling.bad_words):
        raise invalid("bad_words", "`bad_words` has a blank entry.")
    if not 0 <= sampling.top_k < card.vocab_size:
        sampling.top_k = 0
    if sampling.top_p == 0:  # For OpenAI, 0 means "the likeliest token". Engines reject it.
        sampling.top_p, sampling.top_k = 1.0, 1
    return sampling


def _token_id(key: str) -> int:
    if not (key.isascii() and key.isdigit() and len(key) <= 10):
        raise invalid("logit_bias", f"The keys of `logit_bias` are token ids, and {quoted(key)} is none.")
    return int(key)
