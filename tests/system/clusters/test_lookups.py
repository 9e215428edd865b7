"""Stored responses on a Kafka that is far away, and in lanes that are long. The relay counts the traffic."""

import asyncio
import time

import pytest
from aiokafka import AIOKafkaProducer

from tailrace_schemas.records.ids import StreamAddress, new_stream_id
from tests.harness import Stack
from tests.harness.calls import call, session
from tests.harness.waiting import block_on
from tests.system.clusters.support import delete, start, store, stored_text

FILLER_MB = 150


@pytest.fixture
def near(distant, script_model, tmp_path):
    with Stack(distant, tmp_path, "--lanes", 1) as stack:
        gateway = start(stack, script_model).gateways[0]
        gateway.wait_until(lambda: "now lists every deleted response" in gateway.log)
        yield stack
    distant.reset()


def far_gateway(stack, distant):
    """It has read nothing of `results` yet."""
    gateway = stack.add_gateway("--kafka", distant.far).wait_ready()
    distant.reset()
    return gateway


async def lengthen(stack):
    async with AIOKafkaProducer(bootstrap_servers=stack.kafka) as producer:
        for _ in range(FILLER_MB * 2):
            await producer.send_and_wait(stack.topic("results"), b"x" * 500_000, b"filler", 0)


@pytest.mark.parametrize("different", [1, 100])
async def test_clients_that_come_together_share_their_round_trips(near, distant, different):
    # All at once, since a lookup asks Kafka where each second begins.
    texts = {}
    async with session(near.url) as client:

        async def store_one(text):
            _, stored = await call(
                client, "POST", "/v1/responses", {"input": "Go.", "engine_options": {"text": text}}
            )
            texts[stored["id"]] = text

        await asyncio.gather(*(store_one(f"Number {number}.") for number in range(different)))
    gateway = far_gateway(near, distant)
    distant.round_trip_s = 0.05
    ids = list(texts) * (100 // different)
    began = time.monotonic()
    async with session(gateway.url) as client:
        answers = await asyncio.gather(*(call(client, "GET", f"/v1/responses/{one}") for one in ids))
    assert [answer["output"][0]["content"][0]["text"] for _, answer in answers] == [texts[one] for one in ids]
    # New connections take most of these. Heartbeats and other upkeep add about ten a second.
    assert distant.requests - 10 * (time.monotonic() - began) < 70


def test_an_old_response_is_found_without_reading_what_came_after(near, distant):
    kept, deleted = store(near.url, "Kept."), store(near.url, "Deleted.")
    block_on(lengthen(near))
    delete(near.url, deleted)
    gateway = far_gateway(near, distant)
    assert [stored_text(gateway.url, one) for one in (kept, deleted)] == ["Kept.", 404]
    assert distant.bytes_received < 10 << 20


async def test_a_lookup_that_is_given_up_does_not_start_over(near, distant):
    """A lookup of an unknown id reads all that was written in the minutes after its time."""
    stream_id = new_stream_id("resp_", StreamAddress(int(time.time() * 1000), 0, 0))
    await lengthen(near)
    gateway = far_gateway(near, distant)
    distant.round_trip_s = 0.01
    async with session(gateway.url) as client:
        lookup = asyncio.create_task(call(client, "GET", f"/v1/responses/{stream_id}"))
        while distant.bytes_received < FILLER_MB * 1e6 / 2:
            await asyncio.sleep(0.005)
        lookup.cancel()
    assert stored_text(gateway.url, stream_id) == 404
    assert FILLER_MB * 1e6 < distant.bytes_received < FILLER_MB * 1e6 * 1.2


def test_an_id_that_never_was_is_not_looked_for_beyond_its_time(near, distant):
    block_on(lengthen(near))
    gateway = far_gateway(near, distant)
    yesterday = new_stream_id("resp_", StreamAddress(int(time.time() - 86400) * 1000, 0, 0))
    assert stored_text(gateway.url, yesterday) == 404
    assert distant.bytes_received < 10 << 20
