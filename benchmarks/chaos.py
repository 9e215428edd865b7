"""Kills processes, brokers and PostgreSQL at random under load, and compares with an undisturbed run.

    python -m benchmarks.chaos [--streams 10000] [--kills 50] [--seed 1] [--brokers 3]

The seed fixes the requests, the victims, and after how many streams each dies. Exits with 1 on any problem.
"""

import argparse
import contextlib
import json
import logging
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from operator import itemgetter
from pathlib import Path

from aiokafka.errors import KafkaError

from benchmarks.chaos_mix import EMBEDDER_NAME, Mix
from tailrace_runtime.kafka.topics import topics_of
from tests.harness import Postgres, Stack, cluster, get, wait_for
from tests.harness.models import make_script_model
from tests.harness.topics import admin_client
from tests.harness.waiting import block_on
from tests.integration.kinds.samples import EMBEDDER
from tests.system.faults.audit import distinct_records, problems
from tests.system.faults.clients import Clients
from tests.system.faults.scripts import make_scripts

ROLES = ("gateways", "pipelines", "engines", "dispatchers", "postgres")
KILLS_PER_BROKER_KILL = 12


def plan_kills(rng, streams, kills):
    """Pairs of a number of streams and a role. Each role has its turn, and some kills come close together."""
    roles = ["broker"] * (kills // KILLS_PER_BROKER_KILL)
    roles += [ROLES[number % len(ROLES)] for number in range(kills - len(roles))]
    rng.shuffle(roles)
    return list(zip(sorted(rng.sample(range(streams), kills)), roles, strict=True))


def run_chaos(brokers, postgres, model, folder, *, seed, streams, kills, concurrency, flags=()):
    rng = random.Random(seed)
    # Kills come far faster than in life, so the limits on retries and waiting are raised.
    waits = ("--engine-wait", 120, "--kafka-wait", 300)
    with (
        Stack(brokers, folder, *waits, *flags, database_url=postgres.new_database()) as stack,
        Clients(stack, patient=True) as clients,
        ThreadPoolExecutor(1) as background,
        contextlib.ExitStack() as mixing,
    ):
        for _ in range(2):
            stack.add_gateway(*stack.files_flags), stack.add_dispatcher(*stack.files_flags)
            stack.add_pipeline("--max-attempts", kills + 1), stack.add_script_engine(model)
            stack.add_engine("--engine", "script", "--model", EMBEDDER, "--served-model-name", EMBEDDER_NAME)
        stack.wait_ready()
        wait_for(lambda: all(get(f"{one.url}/v1/models")[1].count('"id"') == 2 for one in stack.gateways))
        mix = Mix(stack, seed)
        mixing.callback(mix.stop)
        scripts = clients.rehearse(make_scripts(min(streams // 10, 120), seed=seed))
        clients.calls.clear()
        jobs = iter([(rng.choice(scripts), rng.random() < 0.7) for _ in range(streams)])
        plan, began_at = plan_kills(rng, streams, kills), time.monotonic()
        for _ in range(concurrency):
            clients.work_through(jobs)
        crashes, outages = [], []
        for mark, role in plan:
            wait_for(lambda mark=mark: len(clients.calls) > mark, "streams to go on", 300)
            crashes += crashed_services(stack)
            victim = rng.choice({"broker": brokers, "postgres": [postgres]}.get(role) or getattr(stack, role))
            print(f"{time.monotonic() - began_at:4.0f} s, stream {mark}: {victim.log_file.stem}", flush=True)
            if role == "broker":
                # One at a time, while other processes go on dying.
                wait(outages)
                outages.append(background.submit(_kill_broker, stack, victim, alone=len(brokers) == 1))
            elif role == "postgres":
                postgres.restart().wait_ready()
            else:
                victim.restart()
        wait_for(lambda: len(clients.calls) == streams, "the last stream to start", 300)
        leaders_moved = sum(outage.result() for outage in outages)
        calls = clients.finish()
        seconds = time.monotonic() - began_at
        mix.stop()
        records = distinct_records(stack, calls)
        mix.audit()
        # Also of requests whose gateway died before it answered, so that no client knows their id.
        differing = [f"{key} has differing records" for key, values in records.items() if len(values) > 1]
        return {
            "streams": len(calls),
            "seconds": round(seconds),
            "kills": Counter(role for _, role in plan),
            "leaders_moved": leaders_moved,
            "ends": Counter(call.end for call in calls),
            "resumed": sum(call.reconnects > 0 for call in calls),
            "moved": sum(values[0]["attempts"] > 1 for values in records.values()),
            "sent_again": Counter(reason for call in calls for reason in set(call.refusals)),
            "tokens": sum(call.answer.usage["completion_tokens"] for call in calls if call.answer.usage),
            "repeated_records": len(stack.records("metrics")) - len(records),
            **mix.counts,
            "problems": [
                *(*crashes, *crashed_services(stack), *differing, *mix.problems, *miscounted(stack)),
                *problems(calls, records, may_be_cut=True),
            ],
        }


def miscounted(stack):
    """Compares usage with the metrics topic, to the token."""
    names = ("prompt_tokens", "cached_tokens", "completion_tokens")
    sums, found = ", ".join(f"sum({name})" for name in ("requests", *names)), {}

    def agree():
        records = {record["request_id"]: record for record in stack.values("metrics")}.values()
        found["metrics"] = (len(records), *(sum(record[name] for record in records) for name in names))
        for table in ("usage WHERE is_counted", "usage_hours"):
            found[table] = tuple(int(value or 0) for value in stack.sql(f"SELECT {sums} FROM {table}")[0])
        return len(set(found.values())) == 1

    with contextlib.suppress(TimeoutError):
        wait_for(agree, timeout=60, interval=1)
    print(f"Requests, and prompt, cached and output tokens: {found}")
    return [] if len(set(found.values())) == 1 else [f"usage differs from metrics: {found}"]


def _kill_broker(stack, broker, *, alone):
    """It stays away until others lead its partitions. Returns how many those were."""
    if alone:
        broker.restart().wait_until(broker.is_ready, "the broker to be back", 300)
        return 0
    before = _partitions(stack)
    broker.kill()
    wait_for(lambda: all(len(one["isr"]) == 2 for one in _partitions(stack)), "an election", 300, 0.5)
    after = _partitions(stack)
    broker.restart().wait_until(broker.is_ready, "the broker to be back", 300)
    wait_for(lambda: all(len(one["isr"]) == 3 for one in _partitions(stack)), "it to catch up", 300, 0.5)
    return sum(old["leader"] != new["leader"] for old, new in zip(before, after, strict=True))


def _partitions(stack):
    async def describe():
        with contextlib.suppress(KafkaError):
            async with admin_client(stack.kafka) as admin:
                return await admin.describe_topics([stack.topic(topic) for topic in topics_of("pipeline")])

    topics = sorted(wait_for(lambda: block_on(describe()), "metadata"), key=itemgetter("topic"))
    return [one for topic in topics for one in sorted(topic["partitions"], key=itemgetter("partition"))]


def crashed_services(stack):
    """Services that exited by themselves. They are started again, so that the run can go on."""
    crashed = [service for service in stack.services if service.returncode is not None]
    return [f"{service.restart().log_file.stem} exited: {service.log[-2000:]}" for service in crashed]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in {"seed": 1, "streams": 10_000, "kills": 50, "concurrency": 150}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument(
        "--keep", type=Path, help="an empty folder in which to keep the logs and Kafka's data"
    )
    parser.add_argument("--brokers", type=int, choices=(1, 3), default=3)
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    options = vars(parser.parse_args())
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as running:
        folder = options.pop("keep") or Path(scratch)
        brokers = [running.enter_context(broker) for broker in cluster(folder, options.pop("brokers"))]
        postgres = running.enter_context(Postgres(folder)).wait_ready()
        report = run_chaos(brokers, postgres, make_script_model(folder / "model"), folder, **options)
    found = report["problems"]
    print(*found[:20], json.dumps(report | {"problems": len(found)}, indent=2), sep="\n")
    return bool(found)


if __name__ == "__main__":
    sys.exit(main())
