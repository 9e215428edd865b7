"""The transformers engine's sampler on one step's logits, beside a sampler that takes one row at a time.

python -m benchmarks.sampling [--device cuda]
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from tailrace_agents.backends.transformers.sampler import Draw, draw_tokens
from tailrace_schemas.records.job import Sampling

ROWS, VOCABULARY, ROUNDS = 64, 152_000, 7
LEAST_GAIN_WITH_TOP_P = 5
CASES: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "temperature 1": {},
    "top_p 0.9": {"top_p": 0.9},
    "top_k 20, top_p 0.95": {"top_k": 20, "top_p": 0.95},
}


def row_by_row(logits: Any, draws: list[Draw]) -> list[int]:
    """The plain way, which release 0.1.0 has: copy to the CPU, and sort each row."""
    tokens = []
    for row, (sampling, seed, _) in zip(logits.cpu(), draws, strict=True):
        scores = row.clone()
        best = float(scores.max())
        if not sampling.temperature:
            tokens.append(int(scores.argmax()))
            continue
        weights = ((scores - best) / sampling.temperature).exp()
        if sampling.top_k:
            weights[weights < weights.topk(sampling.top_k).values[-1]] = 0
        if sampling.top_p < 1:
            left = weights.nonzero()[:, 0]
            ranked, order = weights[left].sort(descending=True)
            weights[left[order[ranked.cumsum(-1) - ranked >= sampling.top_p * ranked.sum()]]] = 0
        tokens.append(int(torch.multinomial(weights, 1, generator=torch.Generator().manual_seed(seed))))
    return tokens


def median_ms(sample: Callable[[Any, list[Draw]], object], logits: Any, sampling: Sampling) -> float:
    times = []
    for position in range(ROUNDS + 1):
        draws = [Draw(sampling, seed, position) for seed in range(ROWS)]
        start = time.perf_counter()
        sample(logits, draws)
        times.append((time.perf_counter() - start) * 1000)
    return statistics.median(times[1:])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    torch.set_num_threads(1)
    logits = (3 * torch.randn((ROWS, VOCABULARY), generator=torch.Generator().manual_seed(0))).to(device)
    print("| Options | Row by row, ms | Batched, ms | Times faster |\n|---|---|---|---|")
    gains = {}
    for name, options in CASES.items():
        sampling = Sampling(max_tokens=1, **options)
        plain, batched = (median_ms(sample, logits, sampling) for sample in (row_by_row, draw_tokens))
        gains[name] = plain / batched
        print(f"| {name} | {plain:.1f} | {batched:.1f} | {gains[name]:.1f} |")
    return int(gains["top_p 0.9"] < LEAST_GAIN_WITH_TOP_P)


if __name__ == "__main__":
    raise SystemExit(main())
