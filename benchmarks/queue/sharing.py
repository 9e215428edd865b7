"""How batches, clients and keys share an engine."""

import asyncio
import statistics
import time
from collections import Counter

from benchmarks.queue import SLOTS, STEP_MS, Figure, add_engine, filler
from tests.harness.calls import CHAT, call, chat, content, session
from tests.integration.api.helpers import openai_client
from tests.integration.dispatch.batches import ended, line, submit, until, with_answers
from tests.system.faults.audit import gauge

CHATS = 500
TOKENS_PER_MINUTE = 12_000
KEYS = f"""
light = "light"
heavy = {{ key = "heavy", weight = 2 }}
limited = {{ key = "limited", tokens_per_minute = {TOKENS_PER_MINUTE} }}
"""


def start(stack, model, gateways=1):
    (keys := stack.folder / "keys.toml").write_text(KEYS)
    flags = [*stack.files_flags, "--api-keys-file", keys, "--shared-limits"]
    add_engine(stack, model), stack.add_pipeline(), stack.add_dispatcher(*flags)
    for _ in range(gateways):
        stack.add_gateway(*flags)
    stack.wait_ready()


def submit_filler(client, rng, lines):
    return submit(client, [line(str(number), body=filler(rng)) for number in range(lines)])


def slots(stack, rng, options):
    start(stack, options.model)
    client = openai_client(stack.url, "light")
    idle = asyncio.run(first_tokens_ms(stack.url, rng))
    batch = with_answers(client, submit_filler(client, rng, 5000), 1)

    def tokens_now():
        return gauge(stack.engines[0], "tailrace_engine_tokens_total"), time.monotonic()

    before, began = tokens_now()
    time.sleep(30)
    after, now = tokens_now()
    # Of the steps that the time had room for, so a late one counts as idle.
    busy = (after - before) / (SLOTS * (now - began) * 1000 / STEP_MS)
    yield Figure("Slots that a batch alone keeps busy", f"{busy:.1%}", busy >= 0.9)

    beside = asyncio.run(first_tokens_ms(stack.url, rng))
    assert client.batches.retrieve(batch.id).status == "in_progress"
    for name, cut in (("median", 49), ("p99", 98)):
        alone, shared = (statistics.quantiles(times, n=100)[cut] for times in (idle, beside))
        value = f"{alone:.0f} ms on an idle engine, {shared:.0f} ms beside the batch"
        yield Figure(f"A chat's first token, {name}", value, shared - alone <= 5 * STEP_MS)


async def first_tokens_ms(url, rng):
    times = []
    async with session(url, "heavy") as client:
        for _ in range(CHATS + 1):
            await asyncio.sleep(rng.uniform(0, STEP_MS / 1000))
            began = time.monotonic()
            async with client.post(CHAT, json=chat(text="Yes", step_ms=STEP_MS, stream=True)) as response:
                response.raise_for_status()
                async for text in response.content:
                    if content(text):
                        times.append((time.monotonic() - began) * 1000)
    assert len(times) == CHATS + 1
    # The first has waited for the model's card.
    return times[1:]


def weights(stack, rng, options):
    start(stack, options.model)

    async def both():
        light = keep_asking([stack.url], "light", 8 * 2 * SLOTS, 45, rng)
        return await asyncio.gather(light, keep_asking([stack.url], "heavy", 2 * SLOTS, 45, rng))

    # In the first seconds, the slots are with whoever came first.
    yield ratio(
        "as clients", *(sum(tokens[second] for second in range(5, 45)) for tokens in asyncio.run(both()))
    )

    light, heavy = openai_client(stack.url, "light"), openai_client(stack.url, "heavy")
    large = with_answers(light, submit_filler(light, rng, 8 * 600), 1)
    small = submit_filler(heavy, rng, 600)
    used = []
    for answers in (30, 500):
        now = until(heavy, small, lambda now, answers=answers: now.request_counts.completed >= answers)
        used.append((light.batches.retrieve(large.id).usage.total_tokens, now.usage.total_tokens))
    yield ratio("in batches", *(last - first for first, last in zip(*used, strict=True)))
    ended(light, light.batches.cancel(large.id))


def ratio(how, light, heavy):
    value = f"1 to {heavy / light:.2f} ({light} and {heavy})"
    return Figure(f"Tokens of the weights 1 and 2, {how}", value, 1.8 <= heavy / light <= 2.2)


def limits(stack, rng, options):
    start(stack, options.model, gateways=3)
    tokens = asyncio.run(keep_asking([one.url for one in stack.gateways], "limited", 12, 240, rng))
    minutes = [sum(tokens[60 * minute + second] for second in range(60)) for minute in range(4)]
    yield Figure("Tokens in the first minute, with what the key had saved up", str(minutes[0]))
    share = sum(minutes[1:]) / (3 * TOKENS_PER_MINUTE)
    value = f"{minutes[1:]}, {share:.1%} of {TOKENS_PER_MINUTE} a minute"
    yield Figure("Tokens in the next three", value, 0.9 <= share <= 1.1)


async def keep_asking(urls, key, clients, seconds, rng):
    """Clients that ignore `Retry-After`. Returns their tokens, by the second in which each answer came."""
    tokens, began = Counter(), time.monotonic()

    async def ask(url):
        async with session(url, key) as client:
            while True:
                status, answer = await call(client, "POST", CHAT, filler(rng))
                if status == 429:
                    await asyncio.sleep(0.1)
                else:
                    tokens[int(time.monotonic() - began)] += answer["usage"]["total_tokens"]

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(ask(urls[number % len(urls)])) for number in range(clients)]
        await asyncio.sleep(seconds)
        for task in tasks:
            task.cancel()
    return tokens
