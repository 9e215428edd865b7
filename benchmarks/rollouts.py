"""Measures mirroring.

    python -m benchmarks.rollouts [delay] [compare]

`delay` times first tokens on a `script` engine of 16 slots and 20 ms steps, before and while mirrors fill
that same engine. It exits with 1 if they make the median or the p99 later by more than a step.
`compare` mirrors questions from SmolLM2-135M to 360M, on `transformers` engines, and runs `tailrace compare`.
"""

import argparse
import asyncio
import logging
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

from tests.harness import Broker, Stack, run, wait_for
from tests.harness.calls import CHAT, chat, content, session
from tests.harness.tiny_model import make_tokenizer, write_model
from tests.integration.api.helpers import CHAT_TIDE, http_client
from tests.integration.rollouts.support import drawn

SLOTS, STEP_MS = 16, 20
CLIENTS, CHATS, WARM_UP_CHATS = 4, 100, 10
ROUTES = """
plain.targets = { small = 1 }
mirrored = { targets = { small = 1 }, mirror = { target = "large" } }
"""
QUESTIONS = [
    "What is the capital of Ireland?",
    "What is 12 times 12?",
    "Say good morning in French.",
    "Who wrote Moby Dick?",
    "Is a whale a fish? Answer yes or no.",
    "Name the longest river in Africa.",
    "What is a weir?",
    "Which planet is closest to the sun?",
]
PORTS = ["Cork", "Dover", "Brest", "Bergen"]


def start(stack):
    (routes := stack.folder / "routes.toml").write_text(ROUTES)
    stack.add_pipeline(), stack.add_gateway("--routes-file", routes)
    stack.wait_ready(600)


def delay(stack):
    model = write_model(stack.folder / "model", make_tokenizer())
    flags = ["--served-model-name", "small", "large", "--max-num-seqs", SLOTS]
    stack.add_engine("--engine", "script", "--model", model, *flags)
    start(stack)
    asyncio.run(first_tokens_ms(stack.url, "plain", WARM_UP_CHATS))
    plain, mirrored = (
        asyncio.run(first_tokens_ms(stack.url, route, CHATS)) for route in ("plain", "mirrored")
    )
    late = {}
    for name, cut in (("median", 49), ("p99", 98)):
        alone, beside = (statistics.quantiles(times, n=100)[cut] for times in (plain, mirrored))
        late[name] = beside - alone
        print(f"A chat's first token, {name}: {alone:.0f} ms without mirrors, {beside:.0f} ms with them")
    ended, dropped = (drawn(stack, "mirrored", outcome) for outcome in ("mirrored", "busy"))
    print(f"Of {len(mirrored)} mirrors, {ended:.0f} have ended and {dropped:.0f} met a full engine")
    return max(late.values()) <= STEP_MS and ended > 0 and dropped > 0


async def first_tokens_ms(url, route, chats):
    """Each client leaves after five tokens, and its mirror goes on for a hundred."""
    body, times = chat(model=route, text=None, step_ms=STEP_MS, max_tokens=100, stream=True), []

    async def ask(client):
        await asyncio.sleep(random.uniform(0, STEP_MS / 1000))
        began, tokens = time.monotonic(), 0
        async with client.post(CHAT, json=body, raise_for_status=True) as response:
            while tokens < 5:
                line = await response.content.readline()
                assert line, "The stream ended"
                if content(line) and (tokens := tokens + 1) == 1:
                    times.append((time.monotonic() - began) * 1000)

    async def keep_asking():
        async with session(url) as client:
            for _ in range(chats):
                await ask(client)

    await asyncio.gather(*(keep_asking() for _ in range(CLIENTS)))
    return times


def compare(stack):
    for name, size in (("small", "135M"), ("large", "360M")):
        flags = ["--model", f"HuggingFaceTB/SmolLM2-{size}-Instruct", "--served-model-name", name]
        stack.add_engine("--engine", "transformers", *flags, env={"OMP_NUM_THREADS": "1"})
    start(stack)
    asked = [(question, None) for question in QUESTIONS]
    asked += [(f"When is high water in {port}?", [CHAT_TIDE]) for port in PORTS]
    with http_client(stack.url) as http:
        wait_for(lambda: http.get("/v1/models/large").is_success)
        for question, tools in asked:
            body = chat(
                question, model="mirrored", tools=tools, max_tokens=40, temperature=0, engine_options=None
            )
            # One request at a time keeps the models from competing for the CPU.
            stack.metrics_record(mirror_of=http.post(CHAT, json=body).raise_for_status().json()["id"])
    result = run("compare", "small", "large", *stack.kafka_flags)
    print(result.stdout + result.stderr, end="")
    return not result.returncode


def main():
    parts = {"delay": delay, "compare": compare}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["delay"])
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    misses = 0
    with tempfile.TemporaryDirectory() as folder, Broker(Path(folder)) as broker:
        for part in options.parts:
            with Stack(broker.wait_ready(), folder, "--lanes", 2) as stack:
                misses += not parts[part](stack)
    return bool(misses)


if __name__ == "__main__":
    sys.exit(main())
