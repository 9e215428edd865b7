"""Runs seeds, and exits with 1 if any of them breaks a promise."""

import argparse
import sys

from tests.simulation.faults import KINDS
from tests.simulation.planted import BUGS, plant
from tests.simulation.pool import Plan, run_all, with_fixed_hashes


def main():
    with_fixed_hashes()
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("seeds", nargs="+", type=int)
    parser.add_argument("--streams", type=int, default=Plan.streams)
    parser.add_argument("--faults", type=int, default=Plan.faults)
    parser.add_argument("--seconds", type=float, default=Plan.seconds, help="Virtual time with traffic.")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS, help="The kinds of fault.")
    parser.add_argument("--only-loops", action="store_true", help="Send only tool loops.")
    parser.add_argument("--log", action="store_true", help="Print what the processes log.")
    parser.add_argument("--trace", metavar="ID", help="Print what the topics hold about a stream.")
    parser.add_argument("--plant", choices=BUGS, help="Plant a bug in the product.")
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()
    if args.plant:
        plant(args.plant)
    options = (args.streams, args.faults, args.seconds, tuple(args.kinds), args.log, args.trace)
    has_failed = False
    for report in run_all([Plan(seed, *options, args.only_loops) for seed in args.seeds], args.jobs):
        print(report, flush=True)
        has_failed |= bool(report.problems)
    return has_failed


sys.exit(main())
