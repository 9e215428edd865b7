"""Measures the longest stall that clients see when a process dies and a spare is up, with default settings.

    python -m benchmarks.failover [--rounds 3]

The kills run again with a stream that already has ten minutes' worth of tokens. A worker's restart is the
time until its `/ready` passes. Exits with 1 if a stall is over its limit.
"""

import argparse
import signal
import sys
import tempfile
import time
from pathlib import Path

from tests.harness import Broker, Stack, wait_for
from tests.harness.models import make_script_model
from tests.system.faults.audit import assert_unharmed, gauge
from tests.system.faults.clients import Clients
from tests.system.faults.scripts import filler, make_scripts

OLD_TOKENS = 30_000


def kill_and_restart(service):
    """As a supervisor would. Returns the seconds that do not count against the limit."""
    began = time.monotonic()
    service.restart().wait_until(service.is_ready, interval=0.02)
    return time.monotonic() - began


def kill(service):
    service.kill()


def freeze(service):
    service.signal(signal.SIGSTOP)


def terminate(service):
    service.terminate()


# Role, fault, and the limit in seconds.
KILLS = [("engine", kill, 2), ("pipeline", kill_and_restart, 1)]
OTHERS = [
    ("engine", terminate, 2),
    ("pipeline", terminate, 2),
    ("engine", freeze, 10),
    ("pipeline", kill, 10),
]


def settle(stack):
    stack.wait_ready()
    wait_for(
        lambda: [gauge(one, "tailrace_pipeline_lanes") for one in stack.pipelines] == [4, 4], "even lanes"
    )


def measure(stack, role, old, stop):
    """Stops the process that has the watched stream, and returns the longest stall and the restart."""
    settle(stack)
    with Clients(stack, step_ms=20) as clients:
        # One token a step, as a model gives them, only faster.
        script, step_ms = (filler(OLD_TOKENS + 5000), 1) if old else (filler(300), 20)
        others = clients.rehearse([script, *make_scripts(12), *(filler(150) for _ in range(12))])[1:]
        watched = clients.start(script, step_ms=step_ms).wait_started()
        victim = max(getattr(stack, f"{role}s"), key=lambda service: _streams(service, role))
        wait_for(lambda: watched.events > (OLD_TOKENS if old else 0), "the stream to grow", 600)
        for call in [clients.start(other) for other in others]:
            call.wait_started(1)
        assert not watched.end
        stopped_at = time.monotonic()
        restart_s = stop(victim) or 0
        records = assert_unharmed(clients)
        assert role != "engine" or records[watched]["attempts"] == 2
    victim.restart()
    # Only plain text is timed. The other scripts are held back as calls or stop strings, fault or no fault.
    timed = [call for call in records if call.script.kind == "filler" and call.heard_at > stopped_at]
    return max(call.longest_stall for call in timed), restart_s


def _streams(service, role):
    return gauge(service, "tailrace_engine_choices" if role == "engine" else "tailrace_pipeline_streams")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, missed = parser.parse_args().rounds, False
    cases = [*((*case, old) for old in (False, True) for case in KILLS), *((*case, False) for case in OTHERS)]
    with (
        tempfile.TemporaryDirectory() as folder,
        Broker(Path(folder, "broker")) as broker,
        Stack(broker.wait_ready(), folder) as stack,
    ):
        model = make_script_model(Path(folder, "model"))
        stack.add_gateway()
        for _ in range(2):
            stack.add_pipeline(), stack.add_script_engine(model, "--drain-timeout", 0)
        for role, stop, limit, old in cases:
            runs = [measure(stack, role, old, stop) for _ in range(rounds)]
            missed |= any(stall - restart > limit for stall, restart in runs)
            case = f"{role}: {stop.__name__}" + (f", with a stream of {OLD_TOKENS} tokens" if old else "")
            stalls = [
                f"{stall:4.1f} s" + (f" (restart {restart:.1f})" if restart else "")
                for stall, restart in runs
            ]
            print(f"{case:58}", *stalls, flush=True)
    return missed


if __name__ == "__main__":
    sys.exit(main())
