"""Short runs of the simulation. `benchmarks/simulation.py` makes a long one."""

import functools
import subprocess
import sys
from pathlib import Path

import pytest

from tests.simulation.planted import BUGS

SHORT = ("--streams", 300, "--faults", 30, "--seconds", 25)
OUTAGES = ("--streams", 300, "--faults", 3, "--seconds", 25, "--kinds", "outage")
# The streams of a frozen engine move only after the log has been trimmed a few times.
SLOW_MOVES = ("--streams", 1000, "--faults", 12, "--seconds", 40, "--kinds", "freeze")
LOOPS = ("--streams", 60, "--faults", 16, "--seconds", 10, "--kinds", "kill", "--only-loops")


@functools.cache
def simulate(*arguments):
    """Several planted bugs share a run without a bug, which is made once."""
    command = [sys.executable, "-m", "tests.simulation", *map(str, arguments)]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


def test_no_promise_is_broken_and_a_seed_repeats_its_run():
    done = simulate(*range(3), 0, *SHORT)
    assert done.returncode == 0, done.stdout + done.stderr
    first, *others, again = done.stdout.splitlines()
    assert len(others) == 2
    assert first == again


@pytest.mark.parametrize("kind", ["lost tail", "wrong clock", "freeze"])
def test_many_faults_of_one_kind(kind):
    done = simulate(1, "--streams", 300, "--faults", 8, "--seconds", 20, "--kinds", kind)
    assert done.returncode == 0, done.stdout + done.stderr
    assert ("events_lost" in done.stdout) == (kind == "lost tail")


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_breaks_a_promise(bug):
    """Any change to the product changes what a seed does, so it tries several."""
    loads = {"outbox": OUTAGES, "trimming": SLOW_MOVES, "tool loop": LOOPS}
    load = loads.get(bug, (*SHORT, "--kinds", "kill"))
    first = 18 if bug == "trimming" else 0
    runs = ((seed, simulate(seed, *load, "--plant", bug)) for seed in range(first, first + 10))
    seed = next((seed for seed, done in runs if " like this: promise " in done.stdout), None)
    assert seed is not None
    assert simulate(seed, *load).returncode == 0
