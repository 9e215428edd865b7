"""Measures how exactly budgets hold, what they cost, and how fast usage is read.

    python -m benchmarks.teams [budget] [first-token] [rows] [--postgres]

Exits with 1 if a figure misses its limit.
"""

import asyncio
import contextlib
import itertools
import json
import random
import statistics
import sys
import time

import aiohttp

from benchmarks.queue import Figure
from benchmarks.storage import main
from tailrace_pipeline.ledger.counting import Ended, count
from tailrace_runtime.clock import now_ms
from tailrace_runtime.database.budgets import month_of
from tailrace_runtime.database.usage_rows import usage_row
from tests.harness import wait_for
from tests.harness.calls import CHAT, chat, session
from tests.harness.postgres import run_on
from tests.integration.api.helpers import http_client
from tests.integration.teams.support import Team, get, start_site, tokens_of

CLIENTS, GATEWAYS, MAX_CALLS = 500, 3, 50
ROWS, TEAMS, MONTH_MS = 1_000_000, 50, 30 * 86_400_000


def budget(stack, model):
    """Two engines and two workers, so that no single process sees all of the team's streams."""
    start_site(stack, model, gateways=GATEWAYS)
    stack.add_script_engine(model), stack.add_pipeline()
    stack.wait_ready()
    cases = [
        ("max_tokens 100", 100_000, {"max_tokens": 100}, None),
        ("no max_tokens", 100_000, {}, None),
        ("no max_tokens, a budget of 5,000", 5000, {}, None),
        ("max_tokens 100, a gateway killed", 100_000, {"max_tokens": 100}, stack.gateways[2]),
        ("no max_tokens, resumable, a gateway killed", 100_000, {"resumable": True}, stack.gateways[2]),
        ("no max_tokens, a worker killed", 100_000, {}, stack.pipelines[0]),
    ]
    for name, limit, fields, victim in cases:
        team = Team(stack, tokens_per_month=limit)
        endings = asyncio.run(_spend(stack, team, victim, **fields))
        stack.wait_ready()
        wait_for(lambda team=team: not get(stack.url, "/team/queue", team.key).json()["data"], interval=0.5)
        share = tokens_of(team.records()) / limit
        is_met = 0.9 <= share <= 1.05 and set(endings) == {"insufficient_quota"}
        yield Figure(f"Budget used, {name}", f"{share:.1%} {sorted(set(endings))}", is_met)


async def _spend(stack, team, victim, resumable=False, **fields):
    """Each client calls until it is refused. Returns the code that each got."""
    body, headers = (
        chat(text=None, step_ms=30, stream=True, **fields),
        {"Tailrace-Resumable": str(resumable).lower()},
    )

    async def client(sessions):
        for one in itertools.islice(itertools.cycle(sessions), MAX_CALLS):
            with contextlib.suppress(aiohttp.ClientError):
                async with one.post(CHAT, json=body, headers=headers) as response:
                    text = await response.read()
                if response.status == 429:
                    return json.loads(text)["error"]["code"]
        return "never refused"

    async with contextlib.AsyncExitStack() as opened:
        sessions = [await opened.enter_async_context(session(one.url, team.key)) for one in stack.gateways]
        turns = (sessions[number % GATEWAYS :] + sessions[: number % GATEWAYS] for number in range(CLIENTS))
        endings = asyncio.gather(*map(client, turns))
        if victim:
            await asyncio.sleep(2.5)
            await asyncio.to_thread(victim.restart)
        return await endings


def first_token(stack, model):
    start_site(stack, model)
    keys = {"a budget": Team(stack, cents=10**9).key, "none": Team(stack).key}
    times, body = {name: [] for name in keys}, chat(text=None, step_ms=2, stream=True, max_tokens=8)
    with http_client(stack.url) as http:
        for name, key in [*keys.items()] * 250:
            began, first = time.perf_counter(), None
            with http.stream("POST", CHAT, json=body, headers={"x-api-key": key}) as response:
                for line in response.iter_lines():
                    first = first or (
                        time.perf_counter() if '"content":"' in line.replace('"content":""', "") else None
                    )
            times[name].append((first - began) * 1000)
    medians = " and ".join(f"{statistics.median(found[50:]):.1f}" for found in times.values())
    yield Figure("Median first token, with a budget and without", f"{medians} ms")


def rows(stack, model):
    """The rows go in through the usage agent's own function, evenly over the last 30 days."""
    start_site(stack, model)
    stack.pipelines[0].terminate()
    rng, end_ms = random.Random(1), int(now_ms())

    def ended(number):
        started_ms = end_ms - MONTH_MS + number * MONTH_MS // ROWS
        # The first team sends half of all requests.
        team, counts = max(rng.randrange(-TEAMS, TEAMS), 0), {"prompt_tokens": 900, "completion_tokens": 100}
        names = {
            "team": f"team-{team}",
            "model": f"model-{rng.randrange(3)}",
            "user": f"user-{rng.randrange(5000)}",
        }
        status = "failed" if number % 1000 == 0 else "completed"
        row = usage_row(
            id=f"chatcmpl-{number:032}",
            status=status,
            api="chat",
            started_ms=started_ms,
            is_counted=True,
            cost=0.001,
            **names,
            **counts,
        )
        return Ended(row, month_of(started_ms))

    def fill(connection):
        if connection.dialect.name == "sqlite":
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        count(connection, map(ended, some))

    for start in range(0, ROWS, 20_000):
        some = range(start, start + 20_000)
        run_on(stack.database_url, fill)
    hour_ago, month_ago = end_ms // 1000 - 3600, (end_ms - MONTH_MS) // 1000 - 1
    queries = {
        "The busiest team's last hour, by minute": (
            "/admin/usage",
            {"team": "team-0", "since": hour_ago, "bucket_width": "1m"},
        ),
        "Its last 1,000 requests": ("/admin/requests", {"team": "team-0", "since": hour_ago, "limit": 1000}),
        "Its last 100 failures": ("/admin/requests", {"team": "team-0", "status": "failed"}),
        "A month's bill, by team and model": (
            "/admin/usage",
            {"since": month_ago, "group_by": ["team", "model"]},
        ),
        "A month's costs, by day and team": (
            "/v1/organization/costs",
            {"start_time": month_ago, "limit": 31, "group_by": "project_id"},
        ),
        "A month's bill, by user": ("/admin/usage", {"since": month_ago, "group_by": "user"}),
    }
    for name, (path, query) in queries.items():
        answers = [get(stack.url, path, **query).raise_for_status() for _ in range(3)]
        seconds = max(answer.elapsed.total_seconds() for answer in answers)
        yield Figure(name, f"{seconds * 1000:.0f} ms", seconds < 1 or "user" in name)
    (total,) = get(stack.url, "/admin/usage", since=month_ago).json()["data"]
    yield Figure("Requests in the bill", f"{total['requests']}", total["requests"] == ROWS)


if __name__ == "__main__":
    sys.exit(main({"budget": budget, "first-token": first_token, "rows": rows}, __doc__))
