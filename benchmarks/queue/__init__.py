"""Measures the queue, on PostgreSQL and `script` engines of 16 slots and 20 ms steps.

    python -m benchmarks.queue [slots] [weights] [limits] [kills] [--seed 1] [--lines 50000]

Exits with 1 if a figure misses its limit.
"""

from typing import NamedTuple

from tests.harness.calls import chat

SLOTS, STEP_MS = 16, 20


class Figure(NamedTuple):
    name: str
    value: str
    is_met: bool = True


def add_engine(stack, model):
    return stack.add_script_engine(model, "--max-num-seqs", SLOTS)


def filler(rng):
    """A chat whose answer takes a second on average."""
    return chat(text=None, step_ms=STEP_MS, max_tokens=rng.randint(20, 80))
