"""Runs seeds, and exits with 1 if any of them breaks a promise."""

import argparse
import sys

from tests.simulation.pool import run_all, with_fixed_hashes

MOST_SHOWN = 6


def main():
    with_fixed_hashes()
    from tests.simulation.faults import KINDS
    from tests.simulation.run import Plan

    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("seeds", nargs="+", type=int)
    parser.add_argument("--streams", type=int, default=Plan.streams)
    parser.add_argument("--faults", type=int, default=Plan.faults)
    parser.add_argument("--seconds", type=float, default=Plan.seconds, help="Of virtual time with traffic.")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS, help="Of faults.")
    parser.add_argument("--log", action="store_true", help="Print what the processes log.")
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()
    plans = [Plan(seed, args.streams, args.faults, args.seconds, tuple(args.kinds), args.log) for seed in args.seeds]
    has_failed = False
    for report in run_all(plans, args.jobs):
        print(f"seed {report.plan.seed}: {report.virtual_s:.0f} s, log {report.checksum:08x}, {dict(report.outcomes)}")
        if report.problems:
            has_failed = True
            print(*report.faults, *report.problems[:MOST_SHOWN], f"{len(report.problems)} problems", sep="\n", flush=True)
    return has_failed


sys.exit(main())
