"""Runs the same tests on each target in turn, and prints the medians. See docs/performance.md."""

import argparse
import asyncio
import contextlib
import fcntl
import json
import random
import re
import resource
import shlex
import socket
import statistics
import struct
import sys
import time
from itertools import cycle, islice, pairwise

import load
import report
import scripts
import uvloop
from targets import LOGS, Target

TESTS = "plain-16,plain-64,plain-256,tool-256,plain-1024,flood-256,first-10,first-8000,turn-32000"
WORDS = [
    word
    for word in re.findall(r"[a-z]+", scripts.tokenizer.decode(list(range(300, 9000))))
    if len(scripts.encode(" " + word)) == 1
]


def front(by_role):
    return sum(value for role, value in by_role.items() if role != "engine")


def gap_p99_ms(connections):
    """Tokens that come in one read are one arrival, so sending many at once cannot hide the wait for them."""
    gaps = sorted(b - a for connection in connections for a, b in pairwise(connection.arrivals))
    return gaps[len(gaps) * 99 // 100] * 1e3 if gaps else 0.0


async def streams(target, kind, count, length=250, step_ms=20):
    connections = [await load.connect(port) for port in islice(cycle(target.ports), count)]
    bodies = [target.request(kind, length, step_ms, f"Hello {number}.") for number in range(count)]
    before, started = target.cpu_seconds(), time.perf_counter()
    await asyncio.wait_for(asyncio.gather(*map(load.Connection.post, connections, bodies)), 120)
    wall, tokens = time.perf_counter() - started, count * len(scripts.token_ids(kind, length))
    used = {role: (seconds - before[role]) / tokens * 1e6 for role, seconds in target.cpu_seconds().items()}

    assert all(connection.finished for connection in connections), f"{target.name}: a stream failed"
    for connection in random.sample(connections, min(count, 8)):
        content, arguments = connection.answer()
        assert content.strip() == scripts.text(kind, length).removesuffix(scripts.CALL).strip(), (
            f"{target.name}: wrong text"
        )
        assert kind != "tool" or json.loads(arguments) == scripts.ARGUMENTS, f"{target.name}: wrong call"
    return {
        "front_us": front(used),
        "total_us": sum(used.values()),
        "tokens_per_s": tokens / wall,
        "gap_p99_ms": gap_p99_ms(connections),
        "front_mb": front(target.megabytes()),
        **{f"{role}_us": us for role, us in used.items()},
    }


async def first_token_ms(target, body, gateway=0):
    connection = await load.connect(target.ports[gateway])
    await asyncio.wait_for(connection.post(body), 20)
    assert connection.finished, f"{target.name}: {bytes(connection.received[-300:])}"
    return connection.first_token_s * 1e3


def words(count):
    return " ".join(random.choices(WORDS, k=count))


def percentiles(times):
    return {
        "p50_ms": statistics.median(times),
        "p99_ms": statistics.quantiles(times, n=100, method="inclusive")[-1],
    }


async def new_prompts(target, size):
    bodies = [target.request("plain", 1, 0, words(size)) for _ in range(100)]
    return percentiles([await first_token_ms(target, body) for body in bodies])


async def next_turns(target, size):
    history, times = [{"role": "user", "content": words(size)}, {"role": "assistant", "content": "The"}], []
    for _ in range(41):
        body = target.request("plain", 1, 0, words(20), history)
        times.append(await first_token_ms(target, body))
        history = [*json.loads(body)["messages"], {"role": "assistant", "content": "The"}]
    return percentiles(times[1:])


def measure(target, test):
    kind, size = test.split("-")
    return {
        "plain": lambda n: streams(target, "plain", n),
        "tool": lambda n: streams(target, "tool", n),
        "flood": lambda n: streams(target, "plain", n, 1000, 0),
        "first": lambda n: new_prompts(target, n),
        "turn": lambda n: next_turns(target, n),
    }[kind](int(size))


async def warm_up(target):
    deadline = time.monotonic() + 600  # vLLM's imports take minutes on a busy machine
    while True:
        target.cpu_seconds()  # exits if a process has
        with contextlib.suppress(OSError, AssertionError):
            for gateway in range(len(target.ports)):
                await first_token_ms(target, target.request("plain", 1, 0), gateway)
            break
        if time.monotonic() > deadline:
            sys.exit(f"{target.name} never answered: see {LOGS}")
        await asyncio.sleep(0.5)
    for _ in range(15):  # long enough for a JVM to compile its hot paths
        await new_prompts(target, 10)
    await streams(target, "tool", 16, 1000, 2)


async def compare(targets, tests, rounds):
    for target in targets:
        await warm_up(target)
    all_medians = {test: {} for test in tests}
    for test in tests:
        runs = {target.name: [] for target in targets}
        for turn in range(rounds):
            for target in targets[:: -1 if turn % 2 else 1]:
                runs[target.name].append(await measure(target, test))
        for name, results in runs.items():
            medians = {
                figure: round(statistics.median(result[figure] for result in results), 1)
                for figure in results[0]
            }
            print(json.dumps({"test": test, "target": name, **medians}), flush=True)
            all_medians[test][name] = medians
    return all_medians


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tailrace", default="tailrace", type=shlex.split, help="the command to measure")
    parser.add_argument("--vllm", default="vllm", type=shlex.split, help="the command of vLLM 0.33")
    parser.add_argument("--targets", default="tailrace,dynamo,smg,vllm")
    parser.add_argument(
        "--build", action="append", default=[], metavar="NAME=COMMAND", help="another Tailrace to measure"
    )
    parser.add_argument("--engines", default=1, type=int, help="of each Tailrace")
    parser.add_argument("--gateways", default=1, type=int, help="of each Tailrace, with as many workers")
    parser.add_argument("--tests", default=TESTS)
    parser.add_argument("--rounds", default=3, type=int)
    parser.add_argument("--chart", help="where to draw CPU per token against streams")
    options = parser.parse_args()

    with socket.socket() as handle:  # SIOCSIFFLAGS: a new namespace's loopback starts down
        fcntl.ioctl(handle, 0x8914, struct.pack("16sH22x", b"lo", 0x41))
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with contextlib.ExitStack() as running:
        builds = {
            name: shlex.split(command) for name, command in (one.split("=", 1) for one in options.build)
        }
        commands = {"tailrace": options.tailrace, **builds}
        targets = [
            running.enter_context(
                Target(name, commands.get(name), options.engines, options.gateways, options.vllm)
            )
            for name in dict.fromkeys([*options.targets.split(","), *builds])
        ]
        results = uvloop.run(compare(targets, options.tests.split(","), options.rounds))
    print(report.table(results))
    if options.chart:
        report.chart(results, options.chart)


if __name__ == "__main__":
    main()
