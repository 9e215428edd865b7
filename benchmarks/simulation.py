"""A long run of the simulation of the whole cluster: `python -m benchmarks.simulation`.

It runs one seed after another, and prints each broken promise and the totals.
"""

import argparse
import os
import sys
import time
from collections import Counter

from tests.simulation.pool import Plan, run_all, with_fixed_hashes


def main() -> bool:
    with_fixed_hashes()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--runs", type=int, default=500, help=f"Each has {Plan.streams} streams and {Plan.faults} faults."
    )
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    args = parser.parse_args()
    began, outcomes, faults, failed, virtual_s = time.monotonic(), Counter(), Counter(), [], 0.0
    for report in run_all([Plan(args.first_seed + number) for number in range(args.runs)], args.jobs):
        outcomes += report.outcomes
        faults.update(fault.kind for fault in report.faults)
        virtual_s += report.virtual_s
        if report.problems:
            failed.append(report.plan.seed)
            print(report, flush=True)
        print(f"seed {report.plan.seed}: {outcomes.total():,} streams so far", file=sys.stderr)
    print(f"{outcomes.total():,} streams: {dict(outcomes.most_common())}")
    print(f"{faults.total():,} faults: {dict(faults.most_common())}")
    print(f"{virtual_s / 3600:.1f} virtual hours in {(time.monotonic() - began) / 60:.1f} minutes")
    print(f"Seeds that broke a promise: {failed or 'none'}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
