"""Turns one step's logits into each sequence's next token."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch

from tailrace_agents.backends.base import Refusal, RunningChoice
from tailrace_agents.backends.common import engine_failure, prompt_row, token_logprobs
from tailrace_agents.backends.transformers.sampler import Drawn, draw_tokens
from tailrace_agents.backends.transformers.sequence import Sequence
from tailrace_schemas.records.tokens import Failure, PromptRow, TokenLogprobs

_NO_TOKEN = Refusal("No token is left that the grammar, allowed_token_ids and bad_words all allow.").failure
_NO_NUMBERS = engine_failure(
    "Sampling failed: the scores are not numbers; another --dtype or a milder penalty may help."
)


@dataclass(slots=True)
class Report:
    generation: RunningChoice
    token: int | None = None
    logprobs: TokenLogprobs | None = None
    finish: Literal["stop", "length"] | None = None
    failure: Failure | None = None
    prompt_rows: list[PromptRow] | None = None
    pooled: list[float] | None = None


@torch.inference_mode()  # type: ignore[untyped-decorator]
def advance(sequences: list[Sequence], logits: Any) -> list[Report]:
    """Give each sequence a token. This overwrites `logits`. If it raises, no sequence has changed."""
    reports = [Report(sequence.generation) for sequence in sequences]
    counts = {
        row: count
        for row, sequence in enumerate(sequences)
        if (count := sequence.generation.job.sampling.logprobs) is not None
    }
    # As in vLLM, logprobs come from the raw logits, before any option changes them.
    own_logprobs = logits[list(counts)].log_softmax(-1) if counts else None
    for row, sequence in enumerate(sequences):
        try:
            if sequence.has_rules:
                sequence.adjust(logits[row])
        except Refusal as refusal:
            reports[row].failure = refusal.failure
    drawn = draw_tokens(logits, [sequence.next_draw() for sequence in sequences])
    logprobs = _logprobs(own_logprobs, counts, drawn) if counts else {}

    for row, (sequence, report, (token, best)) in enumerate(zip(sequences, reports, drawn, strict=True)):
        if not (report.failure or math.isfinite(best)):
            report.failure = _NO_TOKEN if best == -math.inf else _NO_NUMBERS
        if not report.failure:
            report.token, report.logprobs, report.finish = token, logprobs.get(row), sequence.append(token)
        if report.finish or report.failure:
            sequence.done = True
    return reports


def _logprobs(own: Any, counts: dict[int, int], drawn: list[Drawn]) -> dict[int, TokenLogprobs]:
    """Return logprobs by row. `counts` has each row's number of alternatives, and `own` its logprobs."""
    tokens = torch.tensor([[drawn[row].token] for row in counts], device=own.device)
    listed = torch.cat([own.topk(min(max(counts.values()), own.shape[1])).indices, tokens], dim=1)
    return {
        row: token_logprobs(drawn[row].token, dict(zip(ids, values, strict=True)), count)
        for (row, count), ids, values in zip(
            counts.items(), listed.tolist(), own.gather(1, listed).tolist(), strict=True
        )
    }


def prompt_rows(logits: Any, following: list[int], alternatives: int) -> list[PromptRow]:
    """Return a chunk's prompt logprobs. `following` has the prompt token after each row, if any."""
    logprobs = logits[: len(following)].log_softmax(-1)
    own = logprobs.gather(1, torch.tensor(following, dtype=torch.long, device=logits.device)[:, None])
    ranks, best = (logprobs > own).sum(-1) + 1, logprobs.topk(min(alternatives, logprobs.shape[1]))
    rows = []
    for token, (logprob,), rank, ids, values in zip(
        following, own.tolist(), ranks.tolist(), best.indices.tolist(), best.values.tolist(), strict=True
    ):
        likeliest = {
            each: (value, top_rank) for top_rank, (each, value) in enumerate(zip(ids, values, strict=True), 1)
        }
        rows.append(prompt_row(token, likeliest | {token: (logprob, rank)}))
    return rows
