"""Gives each run an operating-system process of its own, forked from one that has imported everything."""

import gc
import multiprocessing
import os
import sys
from dataclasses import dataclass

from tests.simulation.faults import KINDS


@dataclass(frozen=True)
class Plan:
    seed: int
    streams: int = 2000
    faults: int = 20
    seconds: float = 40
    kinds: tuple = KINDS
    log: bool = False
    # The run prints what the topics hold about this stream.
    trace: str | None = None
    # All clients run tool loops.
    only_loops: bool = False


def with_fixed_hashes():
    """Restarts this program if need be, since the order of a set of strings decides what happens first."""
    if os.environ.get("PYTHONHASHSEED") != "0":
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})


def run_all(plans, jobs=1):
    """Yields the reports in the plans' order."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    import tailrace_agents.backends.script  # noqa: F401
    from tests.simulation.run import run

    gc.collect()
    gc.freeze()
    with multiprocessing.get_context("fork").Pool(jobs, maxtasksperchild=1) as pool:
        yield from pool.imap(run, plans)
