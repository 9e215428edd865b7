"""The batched sampler against the definition of each option."""

import math
from collections import Counter

import pytest

from tailrace_schemas.records.job import Sampling
from tests.harness.programs import needs

needs("torch")

DRAWS = 3000
# Spread over several of the sampler's blocks.
CHANCES = {5: 0.4, 700: 0.25, 6: 0.15, 300: 0.1, 999: 0.06, 256: 0.04}


def drawn(scores, options, seeds):
    import torch

    from tailrace_agents.backends.transformers.sampler import Draw, draw_tokens

    scores = scores.to(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    draws = [Draw(Sampling(max_tokens=1, **each), seed, 0) for each, seed in zip(options, seeds, strict=True)]
    return [result.token for result in draw_tokens(scores, draws)]


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, 6),
        ({"temperature": 2}, 6),
        ({"temperature": 0}, 1),
        ({"top_k": 2}, 2),
        ({"top_p": 0.7}, 3),
        ({"top_p": 1e-40}, 1),
        ({"min_p": 0.2}, 4),
        ({"top_k": 3, "top_p": 0.7}, 2),
    ],
    ids=str,
)
def test_tokens_come_as_often_as_they_should(options, kept):
    import torch

    scores = torch.full((DRAWS, 1000), -math.inf)
    scores[:, list(CHANCES)] = torch.tensor(list(CHANCES.values())).log()
    counts = Counter(drawn(scores, [options] * DRAWS, range(DRAWS)))
    power = 1 / (options.get("temperature") or 1)
    weights = {token: chance**power for token, chance in list(CHANCES.items())[:kept]}
    assert counts.keys() == weights.keys()
    for token, weight in weights.items():
        assert counts[token] / DRAWS == pytest.approx(weight / sum(weights.values()), abs=0.03)


def test_a_row_draws_the_same_in_any_batch():
    import torch

    options = [
        {},
        {"top_p": 0.3},
        {"temperature": 0},
        {"top_k": 40},
        {"min_p": 0.1},
        {"top_k": 5, "top_p": 0.5},
    ] * 8
    scores = torch.randn((len(options), 5000), generator=torch.Generator().manual_seed(0))
    alone = [drawn(scores[row : row + 1], [each], [row])[0] for row, each in enumerate(options)]
    assert drawn(scores, options, range(len(options))) == alone
