"""Draws the next token of every row of a batch at once, on the device that has the logits."""

import hashlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tailrace_schemas.records.job import Sampling

GREEDY_BELOW = 1e-5
# A draw picks a block of this many tokens, and then a token in it.
_BLOCK = 256


class Draw(NamedTuple):
    sampling: Sampling
    # The seed and position decide the random numbers, so a later attempt draws what the first would have.
    seed: int
    position: int


class Drawn(NamedTuple):
    token: int
    # The row's highest score. The token is valid only if this is finite.
    best: float


def draw_tokens(scores: Any, draws: Sequence[Draw]) -> list[Drawn]:
    """Draw a token from each float32 row of `scores`. A row's result does not depend on the other rows."""
    best, likeliest = scores.max(-1)
    tokens, highest = likeliest.tolist(), best.tolist()
    rows = [
        row
        for row, draw in enumerate(draws)
        if draw.sampling.temperature >= GREEDY_BELOW and math.isfinite(highest[row])
    ]
    if rows:
        random = [draws[row] for row in rows]
        weights = _weights(_select(scores, rows), _select(best, rows), [draw.sampling for draw in random])
        for row, token in zip(rows, _draw_within_top_p(weights, random), strict=True):
            tokens[row] = token
    return [Drawn(token, score) for token, score in zip(tokens, highest, strict=True)]


def _select(tensor: Any, rows: list[int]) -> Any:
    """Select the rows, without a copy if all are wanted."""
    return tensor if len(rows) == len(tensor) else tensor[rows]


def _column(values: list[Any], beside: Any) -> Any:
    return torch.tensor(values, device=beside.device)[:, None]


def _weights(scores: Any, best: Any, options: list[Sampling]) -> Any:
    """Return probabilities relative to the highest, after `min_p` and `top_k`, padded to whole blocks."""
    size = scores.shape[1]
    padded = scores.new_empty((len(scores), math.ceil(size / _BLOCK) * _BLOCK))
    padded[:, size:] = 0
    weights = padded[:, :size]
    torch.sub(scores, best[:, None], out=weights)
    weights.div_(_column([each.temperature for each in options], scores)).exp_()

    least = _column([float(each.min_p) for each in options], scores)
    if limited := [row for row, each in enumerate(options) if 0 < each.top_k < size]:
        counts = [options[row].top_k for row in limited]
        ranked = _select(weights, limited).topk(max(counts)).values
        least[limited] = least[limited].maximum(ranked.gather(1, _column(counts, scores) - 1))
    if limited or any(each.min_p for each in options):
        weights.masked_fill_(weights < least, 0)
    return padded


def _draw_within_top_p(weights: Any, draws: list[Draw]) -> list[int]:
    """Draw within `top_p` by rejection sampling, which needs no sort.

    A token is in the nucleus if the likelier tokens weigh less than `top_p` of the total. Any other token is
    redrawn from the likelier ones. The nucleus keeps its proportions, so the result is exact.
    """
    generators = [_generator(draw) for draw in draws]
    if all(draw.sampling.top_p >= 1 for draw in draws):
        return list(_exponential_draw(weights, generators)[:, 0].tolist())
    shares = [draw.sampling.top_p if draw.sampling.top_p < 1 else math.inf for draw in draws]
    nucleus = weights.sum(-1, keepdim=True) * _column(shares, weights)
    tokens, rows = [0] * len(draws), list(range(len(draws)))
    while rows:
        drawn = _exponential_draw(weights, [generators[row] for row in rows])
        weights.masked_fill_(weights <= weights.gather(1, drawn), 0)
        likelier = weights.sum(-1, keepdim=True)
        is_outside = ((likelier >= nucleus) & (likelier > 0))[:, 0]
        for row, token in zip(rows, drawn[:, 0].tolist(), strict=True):
            tokens[row] = token
        again = is_outside.nonzero()[:, 0].tolist()
        rows, weights, nucleus = [rows[i] for i in again], _select(weights, again), nucleus[again]
    return tokens


def _exponential_draw(weights: Any, generators: list[Any]) -> Any:
    """Draw exactly, by dividing each weight by an exponential random number and taking the largest.

    Unlike a search in the running sum, this seldom changes when a batch rounds the logits differently. Two
    rounds need so few random numbers that the CPU makes them, so every device gets the same ones.
    """
    blocks = weights.view(len(weights), -1, _BLOCK)
    count = blocks.shape[1]
    noise = torch.empty((len(weights), count + _BLOCK))
    for row, generator in zip(noise, generators, strict=True):
        row.exponential_(generator=generator)
    noise = noise.clamp_(min=1e-30).to(weights.device)
    block = (blocks.sum(-1) / noise[:, :count]).argmax(-1)
    inside = blocks[torch.arange(len(blocks), device=weights.device), block]
    return (block * _BLOCK + (inside / noise[:, count:]).argmax(-1))[:, None]


def _generator(draw: Draw) -> Any:
    digest = hashlib.blake2b(f"{draw.seed} {draw.position}".encode(), digest_size=7).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest))
