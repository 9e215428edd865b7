import asyncio
from collections import Counter

import pytest

from tests.harness import Stack, get, wait_for
from tests.harness.calls import CHAT, call, chat, endless, first_chunk, session

SYSTEM = {"role": "system", "content": "Everyone shares this long preamble. " * 50}


@pytest.fixture(scope="module")
def fleet(broker, script_model, tmp_path_factory):
    with Stack(broker, tmp_path_factory.mktemp("fleet")) as stack:
        for _ in range(3):
            stack.add_script_engine(script_model)
        stack.add_pipeline()
        gateways = [stack.add_gateway(), stack.add_gateway()]
        stack.wait_ready()
        all_heard = 'tailrace_live_members{role="engine"} 3.0'
        wait_for(lambda: all(all_heard in get(f"{gateway.url}/metrics")[1] for gateway in gateways))
        yield stack


def engines_of(stack, ids):
    stack.metrics_record(ids[-1])
    wait_for(lambda: set(ids) <= {record["request_id"] for record in stack.values("metrics")})
    engines = {record["request_id"]: record["engine"] for record in stack.values("metrics")}
    return [engines[request_id] for request_id in ids]


async def converse(clients, topic):
    """Four turns, on alternating gateways."""
    messages, ids = [SYSTEM], []
    for turn in range(4):
        messages = [*messages, {"role": "user", "content": f"Topic {topic}, question {turn}."}]
        _, answer = await call(clients[turn % 2], "POST", CHAT, chat(messages))
        messages, ids = [*messages, answer["choices"][0]["message"]], [*ids, answer["id"]]
    return ids


def test_services_that_start_together_take_different_lanes(fleet):
    beats = [beat for beat in fleet.values("heartbeats") if beat["state"] == "up"]
    assert {beat["lanes"][0] for beat in beats if beat["role"] == "engine"} == {0, 1, 2}
    assert {beat["lanes"][0] for beat in beats if beat["role"] == "gateway"} == {0, 1}


async def test_a_conversation_stays_on_one_engine_and_conversations_spread(fleet):
    async with session(fleet.gateways[0].url) as first, session(fleet.gateways[1].url) as second:
        ids = [one for topic in range(60) for one in await converse([first, second], topic)]
    engines = engines_of(fleet, ids)
    assert all(len(set(engines[start : start + 4])) == 1 for start in range(0, len(ids), 4))
    assert len(spread := Counter(engines[::4])) == 3 and min(spread.values()) >= 5


@pytest.mark.parametrize("conversations", [1, 150])
async def test_load_spreads_evenly_even_for_one_conversation(fleet, conversations):
    async with session(fleet.url) as client:
        bodies = [endless(prompt=f"Topic {number % conversations}.") for number in range(150)]
        running = await asyncio.gather(*(client.post(CHAT, json=body) for body in bodies))
        ids = [(await first_chunk(response))["id"] for response in running]
    spread = Counter(engines_of(fleet, ids))
    assert len(spread) == 3 and max(spread.values()) - min(spread.values()) <= 14
    wait_for(lambda: all(beat["streams"] == 0 for beat in fleet.values("heartbeats")[-12:]))
