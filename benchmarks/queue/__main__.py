import argparse
import logging
import random
import sys
import tempfile
from pathlib import Path

import benchmarks.queue
from benchmarks.queue import kills, sharing
from tests.harness import Broker, Postgres, Stack
from tests.harness.models import make_script_model

PARTS = {"slots": sharing.slots, "weights": sharing.weights, "limits": sharing.limits, "kills": kills.kills}


def main():
    parser = argparse.ArgumentParser(
        description=benchmarks.queue.__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--lines", type=int, default=50_000, help="of the batch that meets the kills")
    parser.add_argument(
        "--keep", type=Path, help="an empty folder in which to keep the logs and Kafka's data"
    )
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    misses = 0
    with (
        tempfile.TemporaryDirectory() as scratch,
        Broker(folder := options.keep or Path(scratch)) as broker,
        Postgres(folder) as postgres,
    ):
        options.postgres = postgres.wait_ready()
        options.broker, options.model = broker.wait_ready(), make_script_model(folder / "model")
        for part in options.parts:
            with Stack(broker, folder, database_url=postgres.new_database()) as stack:
                for figure in PARTS[part](stack, random.Random(options.seed), options):
                    print(f"{figure.name}: {figure.value}{'' if figure.is_met else '  MISSED'}", flush=True)
                    misses += not figure.is_met
    return bool(misses)


if __name__ == "__main__":
    sys.exit(main())
