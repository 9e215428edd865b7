"""Who goes first on an engine of four slots. `benchmarks.queue` measures by how much."""

import asyncio
from contextlib import AsyncExitStack

from tests.harness import get, wait_for
from tests.harness.calls import CHAT, call, chat, endless, first_chunk, session
from tests.integration.dispatch.batches import ended, line, submit, texts


def wait_for_held(fleet, count):
    held = f"tailrace_engine_held_choices {count}.0"
    wait_for(lambda: held in get(f"{fleet.engines[0].url}/metrics")[1], held)


async def test_a_batch_is_paused_for_a_client_and_loses_nothing(fleet, ann):
    text = " ".join(f"word{number}" for number in range(60))
    batch = submit(ann, [line(str(number), text=text, step_ms=20) for number in range(5)])
    wait_for_held(fleet, 1)
    async with session(fleet.url, "sk-bob") as client, AsyncExitStack() as streams:
        for _ in range(4):
            await first_chunk(await streams.enter_async_context(client.post(CHAT, json=endless())))
        wait_for_held(fleet, 5)
        assert ann.batches.retrieve(batch.id).request_counts.completed == 0
    assert list(texts(ann, ended(ann, batch)).values()) == [text] * 5
    assert fleet.metrics_record(batch_id=batch.id, custom_id="0")["attempts"] == 1


async def test_a_priority_passes_only_the_requests_of_its_own_key(fleet):
    order = []

    async def ask(client, name, **fields):
        assert (await call(client, "POST", CHAT, chat(step_ms=50, **fields)))[0] == 200
        order.append(name)

    async with (
        session(fleet.url, "sk-ann") as ann,
        session(fleet.url, "sk-bob") as bob,
        AsyncExitStack() as streams,
    ):
        running = [await streams.enter_async_context(ann.post(CHAT, json=endless())) for _ in range(4)]
        for response in running:
            await first_chunk(response)
        asked = []
        for client, name, priority in [(ann, "plain", 0), (ann, "urgent", -1_000_000), (bob, "bob", 0)]:
            asked.append(asyncio.create_task(ask(client, name, priority=priority)))
            await asyncio.to_thread(wait_for_held, fleet, len(asked))
        running[0].close()
        await asyncio.gather(*asked)
    assert order == ["bob", "urgent", "plain"]
