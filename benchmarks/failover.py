"""Measures the longest stall that clients see when a process dies and a spare is up, with default settings.

    python -m benchmarks.failover [--rounds 3]

Each case runs again with a stream that already has ten minutes' worth of tokens. Exits with 1 above 10 s.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from tests.faults.audit import assert_unharmed, gauge
from tests.faults.clients import Clients
from tests.faults.scripts import filler, make_scripts
from tests.harness import Broker, Stack, wait_for
from tests.harness.models import make_script_model

MOST_STALL_S = 10
OLD_TOKENS = 30_000


def settle(stack):
    stack.wait_ready()
    wait_for(
        lambda: [gauge(one, "tailrace_pipeline_lanes") for one in stack.pipelines] == [4, 4], "even lanes"
    )


def measure(stack, role, old, stop):
    """Stops the process that has the watched stream, and returns the longest stall of any stream."""
    settle(stack)
    with Clients(stack, step_ms=20) as clients:
        # One token a step, as a model gives them, only faster.
        script, step_ms = (filler(OLD_TOKENS + 5000), 1) if old else (filler(300), 20)
        others = clients.rehearse([script, *make_scripts(24)])[1:]
        watched = clients.start(script, step_ms=step_ms).wait_started()
        victim = max(getattr(stack, f"{role}s"), key=lambda service: _streams(service, role))
        wait_for(lambda: watched.events > (OLD_TOKENS if old else 0), "the stream to grow", 600)
        for call in [clients.start(other) for other in others]:
            call.wait_started(1)
        assert not watched.end
        stopped_at = time.monotonic()
        getattr(victim, stop)()
        records = assert_unharmed(clients)
        assert role != "engine" or records[watched]["attempts"] == 2
    victim.restart()
    return max(call.longest_stall for call in records if call.heard_at > stopped_at)


def _streams(service, role):
    return gauge(service, "tailrace_engine_choices" if role == "engine" else "tailrace_pipeline_streams")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, worst = parser.parse_args().rounds, 0
    cases = [(role, old, "kill") for old in (False, True) for role in ("pipeline", "engine")]
    with (
        tempfile.TemporaryDirectory() as folder,
        Broker(Path(folder, "broker")) as broker,
        Stack(broker.wait_ready(), folder) as stack,
    ):
        model = make_script_model(Path(folder, "model"))
        stack.add_gateway()
        for _ in range(2):
            stack.add_pipeline(), stack.add_script_engine(model)
        for role, old, stop in [*cases, ("pipeline", False, "terminate")]:
            stalls = [measure(stack, role, old, stop) for _ in range(rounds)]
            worst = max(worst, *stalls)
            case = f"{stop} {role}" + (f", with a stream of {OLD_TOKENS} tokens" if old else "")
            print(f"{case:48}", *(f"{stall:5.1f} s" for stall in stalls), flush=True)
    return worst > MOST_STALL_S


if __name__ == "__main__":
    sys.exit(main())
