"""Kills every kind of process while background responses call MCP tools, and checks each response.

    python -m benchmarks.tool_loops [--runs 1000] [--calls 5] [--kills 50] [--seed 1]

A reader follows each response, and resumes at any gateway when its own dies. Exits with 1 on any problem.
"""

import argparse
import asyncio
import contextlib
import json
import logging
import random
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import aiohttp

from benchmarks.chaos import crashed_services, miscounted, plan_kills
from tests.harness import Broker, Postgres, Stack
from tests.harness.mcp_server import McpServer, tool_call
from tests.harness.models import make_script_model

LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")
TOOLS = [
    {"type": "mcp", "server_label": "mill", "require_approval": "never", "allowed_tools": ["read", "write"]}
]
LONGEST_S = 3000


class Run:
    def __init__(self, number, calls, rng):
        self.name, self.tools = f"run-{number}", [rng.choice(["read", "write"]) for _ in range(calls)]
        self.events, self.connections = [], 0

    def body(self):
        turns = [f"Step {n}.{tool_call(tool, key=f'{self.name}/{n}')}" for n, tool in enumerate(self.tools)]
        options = {"turns": [*turns, "Done."], "step_ms": 100, "tokens_per_step": 8}
        return {
            "model": "m",
            "input": "Go.",
            "tools": TOOLS,
            "background": True,
            "stream": True,
            "engine_options": options,
        }

    async def follow(self, session, urls, rng):
        headers = {"Idempotency-Key": self.name, "X-Request-Id": self.name}
        while not self.events or self.events[-1]["type"] not in LAST_EVENTS:
            url = f"{rng.choice(urls)}/v1/responses"
            if self.events:
                query = {"stream": "true", "starting_after": self.events[-1]["sequence_number"]}
                asking = session.get(f"{url}/{self.events[0]['response']['id']}", params=query)
            else:
                asking = session.post(url, json=self.body(), headers=headers)
            with contextlib.suppress(aiohttp.ClientError):
                async with asking as response:
                    assert response.status in (200, 503), await response.text()
                    self.connections += response.status == 200
                    async for line in response.content:
                        if line.startswith(b"data: {") and line.endswith(b"}\n"):
                            self.events.append(json.loads(line[6:]))
            await asyncio.sleep(0.5)

    @property
    def calls(self):
        return [item for item in self.events[-1]["response"]["output"] if item["type"] == "mcp_call"]

    def problems(self, server, records):
        response = self.events[-1]["response"]
        if response["status"] != "completed" or len(self.calls) != len(self.tools):
            yield f"it is {response['status']} after {len(self.calls)} calls: {response['error']}"
        if [event["sequence_number"] for event in self.events] != list(range(len(self.events))):
            yield "its sequence numbers are broken"
        said = "".join(
            event["delta"] for event in self.events if event["type"] == "response.output_text.delta"
        )
        if said != "".join(f"Step {n}." for n in range(len(self.tools))) + "Done.":
            yield f"its reader got {said!r}"
        for number, (tool, call) in enumerate(zip(self.tools, self.calls, strict=False)):
            count = server.calls[tool, key := f"{self.name}/{number}"]
            if call["output"] not in (None, f"{tool} {key} number {count}") or (
                tool == "write" and count > 1
            ):
                yield f"its call {number} was made {count} times, and has the result {call['output']!r}"
        billed = [record["completion_tokens"] for record in records if record["completion_tokens"]]
        if (len(billed), sum(billed)) != (len(self.tools) + 1, response["usage"]["output_tokens"]):
            yield f"its turns were billed as {billed}"


async def drive(stack, victims, runs, plan, concurrency, rng):
    """Returns the services that exited by themselves."""
    waiting, ended, crashes = iter(runs), [], []

    async def work(session):
        for run in waiting:
            await run.follow(session, [gateway.url for gateway in stack.gateways], rng)
            ended.append(run)

    async def supervise(until):
        while len(ended) < until:
            crashes.extend(crashed_services(stack))
            await asyncio.sleep(0.1)

    async def kill():
        for mark, role in plan:
            await supervise(mark)
            victim = rng.choice(victims[role])
            print(f"{len(ended)} runs have ended: {victim.log_file.stem}", flush=True)
            await asyncio.to_thread(victim.restart)
            if role in ("broker", "postgres"):
                await asyncio.to_thread(victim.wait_ready)
        await supervise(len(runs))

    options = {
        "connector": aiohttp.TCPConnector(limit=0),
        "timeout": aiohttp.ClientTimeout(),
        "read_bufsize": 1 << 20,
    }
    async with asyncio.timeout(LONGEST_S), aiohttp.ClientSession(**options) as session:
        await asyncio.gather(kill(), *(work(session) for _ in range(concurrency)))
    return crashes


def measure(folder, *, runs, calls, kills, seed, concurrency):
    rng, model = random.Random(seed), make_script_model(folder / "model")
    # Kills come far faster than in life, so the limits on retries and waiting are raised.
    waits = ("--engine-wait", 120, "--kafka-wait", 300)
    with (
        Broker(folder / "broker") as broker,
        Postgres(folder) as postgres,
        McpServer(call_s=0.2) as server,
        Stack(
            broker.wait_ready(), folder, *waits, database_url=postgres.wait_ready().new_database()
        ) as stack,
    ):
        (folder / "servers.toml").write_text(f'[mill]\nurl = "{server.url}"')
        flags = ("--mcp-servers-file", folder / "servers.toml")
        for _ in range(2):
            stack.add_gateway(*flags), stack.add_dispatcher(*flags)
            stack.add_pipeline("--max-attempts", kills + 1), stack.add_script_engine(model)
        stack.wait_ready(300)
        victims = {role: getattr(stack, role) for role in ("gateways", "pipelines", "engines", "dispatchers")}
        victims |= {"broker": [broker], "postgres": [postgres]}
        all_runs, began_at = [Run(number, calls, rng) for number in range(runs)], time.monotonic()
        plan = plan_kills(rng, runs - concurrency // 2, kills)
        problems = asyncio.run(drive(stack, victims, all_runs, plan, concurrency, rng))
        seconds = time.monotonic() - began_at
        # This waits until usage has caught up with the metrics records.
        problems += miscounted(stack)
        records = defaultdict(dict)
        for record in stack.values("metrics"):
            records[record["x_request_id"]][record["request_id"]] = record
        problems += [
            f"{run.name}: {one}"
            for run in all_runs
            for one in run.problems(server, records[run.name].values())
        ]
        return {
            "runs": Counter(run.events[-1]["response"]["status"] for run in all_runs),
            "seconds": round(seconds),
            "kills": Counter(role for _, role in plan),
            "calls": Counter(call["status"] for run in all_runs for call in run.calls),
            "calls_made_again": Counter(tool for (tool, _), count in server.calls.items() if count > 1),
            "readers_who_resumed": sum(run.connections > 1 for run in all_runs),
            "problems": problems,
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in {"seed": 1, "runs": 1000, "calls": 5, "kills": 50, "concurrency": 60}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--keep", type=Path, help="an empty folder in which to keep the logs and the data")
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    options = vars(parser.parse_args())
    with tempfile.TemporaryDirectory() as scratch:
        report = measure(options.pop("keep") or Path(scratch), **options)
    found = report["problems"]
    print(*found[:20], json.dumps(report | {"problems": len(found)}, indent=2), sep="\n")
    return bool(found)


if __name__ == "__main__":
    sys.exit(main())
