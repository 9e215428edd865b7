"""Measures what storing costs, on SQLite and a `script` engine.

    python -m benchmarks.storage [chain] [burst] [first-token] [memory] [rows]

Exits with 1 if a figure misses its limit.
"""

import argparse
import asyncio
import itertools
import json
import logging
import random
import sqlite3
import statistics
import sys
import tempfile
import time
import tracemalloc
from contextlib import ExitStack, closing
from pathlib import Path

from benchmarks.queue import Figure
from tailrace_agents.backends.script import FILLER
from tailrace_pipeline.core.lane import LaneState
from tailrace_pipeline.text import Vocabulary
from tailrace_runtime.clock import now_ms
from tailrace_runtime.encoding.records import encode
from tailrace_schemas.records.ids import StreamAddress, new_stream_id
from tailrace_schemas.records.job import Parsing, Tool
from tailrace_schemas.records.tokens import Opened
from tests.harness import Broker, Postgres, Stack, get, wait_for
from tests.harness.calls import call, session
from tests.harness.models import make_script_model
from tests.integration.api.helpers import http_client

RESPONSES, TURNS, TURN_CHARACTERS = "/v1/responses", 300, 1127


def start(stack, model):
    stack.add_script_engine(model, "--max-model-len", 400_000, "--max-num-seqs", 2048)
    stack.add_pipeline(), stack.add_gateway()
    return stack.wait_ready()


def asking(text, **fields):
    return {"model": "m", "input": text, "engine_options": {"text": text}, **fields}


def words(rng, characters):
    return " ".join(rng.choices(FILLER.split(), k=characters))[:characters]


def database_file(stack):
    return Path(stack.database_url.removeprefix("sqlite:///"))


def chain(stack, model):
    rng, previous, sizes = random.Random(1), None, {}
    with http_client(start(stack, model).url) as http:
        for turn in range(1, TURNS + 1):
            body = asking(words(rng, TURN_CHARACTERS), previous_response_id=previous)
            previous = http.post(RESPONSES, json=body).raise_for_status().json()["id"]
            if turn in (TURNS // 10, TURNS):
                sizes[turn] = stack.sql(
                    "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
                )[0][0]
    for turn, size in sizes.items():
        text = 2 * TURN_CHARACTERS * turn
        yield Figure(
            f"{turn} turns",
            f"{size / 1e3:.0f} kB for {text / 1e3:.0f} kB of text: {size / text:.1f} times",
            turn < TURNS or size < 5 * text,
        )


def burst(stack, model):
    async def one(client):
        body = {"model": "m", "input": "Go.", "max_output_tokens": 100, "engine_options": {"step_ms": 100}}
        status, answer = await call(client, "POST", RESPONSES, body)
        return status == 200 and await call(client, "GET", f"{RESPONSES}/{answer['id']}") == (200, answer)

    async def run():
        async with session(stack.url) as client:
            asking_all = asyncio.gather(*(one(client) for _ in range(1024)))
            most = 0
            while not asking_all.done():
                most = max(most, (await call(client, "GET", "/load"))[1]["server_load"])
                await asyncio.sleep(0.2)
            return most, asking_all.result().count(False)

    start(stack, model)
    most, errors = asyncio.run(run())
    yield Figure("Stored streams at once, and errors", f"{most}; {errors}", most == 1024 and not errors)


def first_token(stack, model):
    times = {True: [], False: []}
    with http_client(start(stack, model).url) as http:
        for store in [True, False] * 350:
            began, first = time.perf_counter(), None
            body = {
                "model": "m",
                "input": "Go.",
                "stream": True,
                "store": store,
                "max_output_tokens": 16,
                "engine_options": {"step_ms": 2},
            }
            with http.stream("POST", RESPONSES, json=body) as response:
                for line in response.iter_lines():
                    first = first or (time.perf_counter() if "output_text.delta" in line else None)
            times[store].append((first - began) * 1000)
    stored, other = (statistics.median(times[store][50:]) for store in (True, False))
    yield Figure("Median first token, stored and not", f"{stored:.1f} and {other:.1f} ms", stored - other < 5)


def memory(stack, model):
    """Feeds prose to a worker's core, and counts what it holds."""
    from tokenizers import Tokenizer

    source = (model / "tokenizer.json").read_text()
    vocabulary, prose = (
        Vocabulary(source, []),
        Path(__file__).parents[1].joinpath("docs/operations.md").read_text(),
    )
    ids = Tokenizer.from_str(source).encode(prose).ids
    parsing = Parsing(tool_parser="hermes", reasoning_parser="qwen3", tools=[Tool(name="ping")])

    def held(tokens, keep, count=20):
        lane = LaneState(lambda _: vocabulary)
        streams = [new_stream_id("resp_", StreamAddress(int(now_ms()), 0, 0)) for _ in range(count)]
        tracemalloc.start()
        for one in streams:
            fields = {"api": "responses", "model": "m", "model_hash": "", "prompt_tokens": 1, "deadline": 0}
            lane.apply(json.loads(encode(Opened(t=0, id=one, parsing=parsing, keep=keep, **fields))))
        for position, token in zip(range(tokens), itertools.cycle(ids)):
            lane.apply({"type": "step", "t": 0, "rows": [[one, 0, 0, position, [token]] for one in streams]})
            lane.out.events[0].clear()
        size, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert len(lane.streams) == count and not lane.out.problems
        return size / count

    held(len(ids), False, 1)
    for tokens in (200, 2000, 20_000):
        stored, other = held(tokens, True), held(tokens, False)
        yield Figure(
            f"A stream of {tokens} tokens, stored and not",
            f"{stored / 1e3:.1f} and {other / 1e3:.1f} kB",
            stored < 1.5 * other,
        )


def rows(stack, model):
    """Copies one real response's rows under new ids."""
    rng, ids, gateway = random.Random(1), [], start(stack, model).gateways[0]
    with http_client(stack.url) as http:
        original = http.post(RESPONSES, json=asking("Fine.")).json()["id"]
    for count in (100_000, 1_000_000):
        for service in stack.services[1:]:
            service.terminate()
        began_ms = int(now_ms()) - 86_400_000 + len(ids)
        new = [new_stream_id("resp_", StreamAddress(began_ms + n, 0, 0)) for n in range(count - len(ids))]
        _copy_rows(database_file(stack), original, new)
        ids += new
        stack.pipelines[0].restart().wait_ready()
        starts = []
        for _ in range(3):
            gateway.kill()
            began = time.perf_counter()
            gateway.restart()
            wait_for(lambda: get(f"{gateway.url}{RESPONSES}/{original}")[0] == 200, interval=0.02)
            starts.append(time.perf_counter() - began)
        with http_client(stack.url) as http:
            gets = [
                http.get(f"{RESPONSES}/{one}").raise_for_status().elapsed.total_seconds()
                for one in rng.sample(ids, 1000)
            ]
        size = database_file(stack).stat().st_size
        value = (
            f"{statistics.median(gets) * 1000:.1f} ms; {statistics.median(starts):.2f} s; {size / 1e6:.0f} MB"
        )
        yield Figure(f"{count} responses: a GET; a gateway's start; the file", value)


def _copy_rows(file, original, ids):
    with closing(sqlite3.connect(file)) as database:
        database.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; CREATE TEMP TABLE new (id)"
        )
        database.executemany("INSERT INTO new VALUES (?)", zip(sorted(ids)))
        for table in ("streams", "turns"):
            others = ", ".join(
                name for _, name, *_ in database.execute(f"PRAGMA table_info({table})") if name != "id"
            )
            copies = f"SELECT new.id, {others} FROM {table} AS old, new WHERE old.id = ?"
            database.execute(f"INSERT INTO {table} (id, {others}) {copies}", [original])
        database.commit()
        database.execute("PRAGMA journal_mode = WAL")


PARTS = {"chain": chain, "burst": burst, "first-token": first_token, "memory": memory, "rows": rows}


def main(all_parts, description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(all_parts))
    parser.add_argument("--postgres", action="store_true", help="use PostgreSQL in place of SQLite")
    args, misses = parser.parse_args(), 0
    if unknown := set(args.parts) - set(all_parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory() as folder, Broker(folder) as broker, ExitStack() as running:
        model = make_script_model(Path(folder, "model"))
        postgres = running.enter_context(Postgres(folder)).wait_ready() if args.postgres else None
        for part in args.parts:
            with Stack(
                broker.wait_ready(), folder, database_url=postgres and postgres.new_database()
            ) as stack:
                for figure in all_parts[part](stack, model):
                    print(f"{figure.name}: {figure.value}{'' if figure.is_met else '  MISSED'}", flush=True)
                    misses += not figure.is_met
    return bool(misses)


if __name__ == "__main__":
    sys.exit(main(PARTS, __doc__))
