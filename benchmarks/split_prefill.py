"""Compares the gaps between tokens on four `script` engines, with and without split prefill.

    python -m benchmarks.split_prefill [--seconds 15]

An engine steps every 25 ms, whatever its batch. It reads 12,000 prompt tokens a second, and its steps wait
for each chunk of 2,048. Fetching a cache costs nothing. Both fleets get the same requests, at the same random
times, and clients take the times. Exits with 1 unless the median of the streams' longest gaps falls to under
a third.
"""

import argparse
import asyncio
import random
import statistics
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import uvloop

from tests.harness import Broker, Stack, wait_for
from tests.harness.calls import session
from tests.harness.tiny_model import make_tokenizer, write_model
from tests.system.faults.audit import gauge

FLEETS = {"four alike": ["both"] * 4, "two and two": ["prefill", "prefill", "decode", "decode"]}
LIMITS = ("--script-prefill-rate", 12_000, "--script-prefill-chunk", 2048)
REQUESTS_PER_S, PROMPT_TOKENS, OUTPUT_TOKENS, STEP_MS = 4, 4096, 100, 25
MOST_GAP = 1 / 3


async def stream(client, delay_s, prompt):
    """Returns the time to the first token, and the longest gap after it, in milliseconds."""
    await asyncio.sleep(delay_s)
    body = {"model": "m", "prompt": prompt, "max_tokens": OUTPUT_TOKENS, "stream": True}
    began = time.monotonic()
    async with client.post("/v1/completions", json=body | {"engine_options": {"step_ms": STEP_MS}}) as answer:
        assert answer.status == 200, await answer.text()
        times = [time.monotonic() async for line in answer.content if b'"text"' in line]
    assert len(times) >= OUTPUT_TOKENS, "A stream ended early"
    return (times[0] - began) * 1000, max(later - earlier for earlier, later in pairwise(times)) * 1000


async def send_all(url, seconds):
    rng = random.Random(0)
    requests = [
        (rng.uniform(0, seconds), rng.choices(range(256), k=PROMPT_TOKENS))
        for _ in range(round(REQUESTS_PER_S * seconds))
    ]
    async with session(url) as client:
        return await asyncio.gather(*(stream(client, *request) for request in requests))


def measure(broker, folder, model, roles, seconds):
    with Stack(broker, folder, "--log-level", "warning") as stack:
        for role in roles:
            stack.add_script_engine(model, *LIMITS, "--role", role)
        stack.add_pipeline()
        gateway = stack.add_gateway()
        stack.wait_ready()
        wait_for(lambda: gauge(gateway, "tailrace_live_members") == len(stack.services))
        first_tokens, gaps = zip(*uvloop.run(send_all(gateway.url, seconds)), strict=True)
        wait_for(lambda: len(stack.records("metrics")) >= len(gaps), "the metrics records")
        return first_tokens, gaps, [record["itl_max_ms"] for record in stack.values("metrics")]


def summary(values):
    return f"median {statistics.median(values):4.0f} ms, most {max(values):4.0f} ms"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=15, help="how long requests arrive at each fleet")
    seconds, medians = parser.parse_args().seconds, []
    with tempfile.TemporaryDirectory() as folder, Broker(Path(folder, "broker")) as broker:
        model = write_model(Path(folder, "model"), make_tokenizer())
        for name, roles in FLEETS.items():
            first_tokens, gaps, own_gaps = measure(broker.wait_ready(), folder, model, roles, seconds)
            print(f"{name}\n  longest gap        {summary(gaps)}\n  same, at an engine {summary(own_gaps)}")
            print(f"  first token        {summary(first_tokens)}", flush=True)
            medians.append(statistics.median(gaps))
    alike, split = medians
    print(f"With split prefill, a stream's longest gap is {split / alike:.2f} times as long.")
    return split >= MOST_GAP * alike


if __name__ == "__main__":
    sys.exit(main())
