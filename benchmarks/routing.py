"""Replays a production trace through two gateways and eight `script` engines, under each routing policy.

    python -m benchmarks.routing TRACE [--speed 1.5] [--kinds chat raw]

TRACE is Mooncake's `conversation_trace.jsonl`, or a part of it. Times are given at the trace's own speed.
Exits with 1 unless `soonest` caches 90% of what one pooled cache would, and its mean time to the first token
is at most 0.7 times that of each other policy.
"""

import argparse
import asyncio
import contextlib
import functools
import json
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import orjson
import uvloop
from tokenizers import Tokenizer

from tailrace_agents.cache.held import RecentPrompts
from tailrace_runtime.models.prefixes import BLOCK_TOKENS
from tests.harness import Broker, Stack, wait_for
from tests.harness.calls import session
from tests.harness.models import make_script_model
from tests.system.faults.audit import gauge

ENGINES, GATEWAYS, CACHE_TOKENS, PREFILL_RATE = 8, 2, 1_024_000, 12_000
TRACE_BLOCK = 512
# 40 tokens a second, in large steps, so that two cores keep up with the faster clock.
TOKEN_MS, TOKENS_PER_STEP = 25, 256
POLICIES = ("soonest", "round-robin", "conversation")
# The trace has a burst every 3 s. The policies run side by side, so their bursts must not meet on the CPU.
STAGGER_S = 1
LEAST_CACHED, MOST_TIME = 0.9, 0.7


class Prompts:
    """Each hash of the trace stands for 512 tokens: ids in a raw prompt, and a message in a chat."""

    def __init__(self, model):
        tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        words = {token_id: tokenizer.decode([token_id]) for token_id in range(300, 9000)}
        self._words = {one: word for one, word in words.items() if word[0] == " " and word[1:].isalpha()}
        self._ids = list(self._words)

    @functools.cache  # noqa: B019
    def _block(self, block_hash, length, as_text):
        ids = random.Random(block_hash).choices(self._ids, k=length)
        return orjson.dumps("".join(map(self._words.get, ids))) if as_text else orjson.dumps(ids)[1:-1]

    def pieces(self, request, kind):
        """The JSON of its prompt. The pieces are shared among requests, which saves gigabytes."""
        starts = range(0, request["input_length"], TRACE_BLOCK)
        lengths = [min(TRACE_BLOCK, request["input_length"] - start) for start in starts]
        # The template adds five tokens to each message.
        lengths = [max(length - 5, 1) for length in lengths] if kind == "chat" else lengths
        return [
            self._block(*block, kind == "chat") for block in zip(request["hash_ids"], lengths, strict=False)
        ]


def body_of(request, pieces, kind, speed):
    if kind == "raw":
        prompt = b'"prompt":[%s]' % b",".join(pieces)
    else:
        roles = [b"system", *[b"user"] * (len(pieces) - 1)]
        turns = (b'{"role":"%s","content":%s}' % turn for turn in zip(roles, pieces, strict=True))
        prompt = b'"messages":[%s]' % b",".join(turns)
    options = {"step_ms": TOKEN_MS * TOKENS_PER_STEP / speed, "tokens_per_step": TOKENS_PER_STEP}
    rest = {"model": "m", "max_tokens": max(request["output_length"], 1), "engine_options": options}
    return b"{%s,%s" % (prompt, orjson.dumps(rest)[1:])


def pooled_share(trace):
    """What one cache as large as all the engines' together would serve."""
    cache, cached = RecentPrompts(ENGINES * CACHE_TOKENS), 0
    for request in trace:
        blocks = range((request["input_length"] - 1) // BLOCK_TOKENS)
        per_hash = TRACE_BLOCK // BLOCK_TOKENS
        hashes = [request["hash_ids"][block // per_hash] * per_hash + block % per_hash for block in blocks]
        cached += cache.cached_tokens(hashes)
        cache.use(hashes)
    return cached / sum(request["input_length"] for request in trace)


async def replay(stack, trace, pieces, kind, speed, began):
    """Returns the time at which each request was due, by its id."""
    path = "/v1/completions" if kind == "raw" else "/v1/chat/completions"

    async def send(client, request, prompt):
        headers = {"Content-Type": "application/json"}
        async with client.post(path, data=body_of(request, prompt, kind, speed), headers=headers) as response:
            assert response.status == 200, await response.text()
            return orjson.loads(await response.read())["id"]

    async with session(stack.gateways[0].url) as first, session(stack.gateways[1].url) as second:
        sent, due = [], []
        for number, (request, prompt) in enumerate(zip(trace, pieces, strict=True)):
            due.append(began + request["timestamp"] / 1000 / speed)
            if (wait_s := due[-1] - time.time()) > 0:
                await asyncio.sleep(wait_s)
            sent.append(asyncio.create_task(send((first, second)[number % GATEWAYS], request, prompt)))
        return dict(zip(await asyncio.gather(*sent), due, strict=True))


def start_fleet(stack, model, policy, speed):
    limits = ("--script-cache-tokens", CACHE_TOKENS, "--script-prefill-rate", PREFILL_RATE * speed)
    for _ in range(ENGINES):
        stack.add_script_engine(model, *limits)
    stack.add_pipeline()
    gateways = [stack.add_gateway("--routing", policy) for _ in range(GATEWAYS)]
    stack.wait_ready()
    wait_for(lambda: all(gauge(one, "tailrace_live_members") == len(stack.services) for one in gateways))


def outcome(stack, due, speed):
    """The share of prompt tokens that was cached, and each first token's delay since its request was due."""
    wait_for(lambda: len(stack.records("metrics")) >= len(due), interval=0.5)
    records = stack.values("metrics")
    cached = sum(one["cached_tokens"] for one in records) / sum(one["prompt_tokens"] for one in records)
    first_tokens = {one["request_id"]: (one["started_at_ms"] + one["ttft_ms"]) / 1000 for one in records}
    return cached, [(first_tokens[request_id] - due_at) * speed for request_id, due_at in due.items()]


def measure(broker, folder, model, trace, kind, speed):
    """The outcome of each policy, on a fleet of its own."""
    prompts = Prompts(model)
    pieces = [prompts.pieces(request, kind) for request in trace]

    async def replay_all():
        starts = [time.time() + turn * STAGGER_S / speed for turn in range(len(stacks))]
        pairs = zip(stacks.values(), starts, strict=True)
        return await asyncio.gather(*(replay(stack, trace, pieces, kind, speed, at) for stack, at in pairs))

    with contextlib.ExitStack() as running:
        stacks = {
            one: running.enter_context(Stack(broker, folder, "--log-level", "warning")) for one in POLICIES
        }
        for policy, stack in stacks.items():
            start_fleet(stack, model, policy, speed)
        dues = zip(POLICIES, uvloop.run(replay_all()), strict=True)
        return {policy: outcome(stacks[policy], due, speed) for policy, due in dues}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--speed", type=float, default=1.5)
    parser.add_argument("--kinds", nargs="+", choices=("chat", "raw"), default=["chat", "raw"])
    parser.add_argument("--requests", type=int, help="only so many of the trace's")
    options = parser.parse_args()
    lines = options.trace.read_text(encoding="utf-8-sig").splitlines()
    trace = [json.loads(line) for line in lines if line.strip()][: options.requests]
    pooled, missed = pooled_share(trace), False
    print(f"{len(trace)} requests, of whose prompts one pooled cache would serve {pooled:.1%}", flush=True)
    with tempfile.TemporaryDirectory() as folder, Broker(Path(folder, "broker")) as broker:
        model = make_script_model(Path(folder, "model"))
        for kind in options.kinds:
            outcomes, means = measure(broker.wait_ready(), folder, model, trace, kind, options.speed), {}
            for policy, (cached, delays) in outcomes.items():
                means[policy], p90 = statistics.mean(delays), statistics.quantiles(delays, n=10)[-1]
                first_token = f"mean {means[policy]:.2f} s, p90 {p90:.2f} s"
                print(f"{kind:4} {policy:12} cached {cached:5.1%}, first token: {first_token}", flush=True)
                missed |= policy == "soonest" and cached < LEAST_CACHED * pooled
            soonest = means.pop("soonest")
            for policy, mean in means.items():
                print(f"{kind:4} soonest takes {soonest / mean:.3f} times as long as {policy}", flush=True)
                missed |= soonest > MOST_TIME * mean
    return missed


if __name__ == "__main__":
    sys.exit(main())
