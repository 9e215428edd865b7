import asyncio
import random
from collections import Counter

import pytest

from tests.harness import Stack, get, wait_for
from tests.harness.calls import CHAT, call, chat, endless, first_chunk, session
from tests.system.faults.audit import gauge

SYSTEM = {"role": "system", "content": "Everyone shares this long preamble. " * 50}


@pytest.fixture(scope="module")
def fleet(broker, script_model, tmp_path_factory):
    with Stack(broker, tmp_path_factory.mktemp("fleet")) as stack:
        for _ in range(3):
            stack.add_script_engine(
                script_model, "--script-cache-tokens", 100_000, "--script-prefill-rate", 20_000
            )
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


def token_ids(seed, length):
    return random.Random(seed).choices(range(100, 40_000), k=length)


async def complete(fleet, gateway, prompt, **fields):
    """Its metrics record, and the tokens that the gateway believed to be cached."""
    before = gauge(gateway, "tailrace_gateway_expected_cached_tokens_total")
    async with session(gateway.url) as client:
        body = {"model": "m", "prompt": prompt, "max_tokens": 1, **fields}
        _, answer = await call(client, "POST", "/v1/completions", body)
    believed = gauge(gateway, "tailrace_gateway_expected_cached_tokens_total") - before
    return fleet.metrics_record(answer["id"]), believed


async def test_raw_prompts_that_begin_alike_spread_and_each_finds_its_cache(fleet):
    prompts = [token_ids("system", 256) + token_ids(seed, 3000) for seed in range(20)]
    firsts = [(await complete(fleet, fleet.gateways[0], prompt))[0] for prompt in prompts]
    assert len({record["engine"] for record in firsts}) == 3
    # A gateway that comes later is told what the engines hold.
    late = fleet.add_gateway().wait_ready()
    wait_for(lambda: gauge(late, "tailrace_live_members") == 7)
    for gateway in (fleet.gateways[1], late):
        for prompt, first in zip(prompts[:5], firsts, strict=False):
            record, believed = await complete(fleet, gateway, [*prompt, 7, 8])
            assert (record["engine"], record["cached_tokens"], believed) == (first["engine"], 3200, 3200)
    salted, believed = await complete(fleet, late, prompts[0], cache_salt="pepper")
    assert (salted["cached_tokens"], believed) == (0, 0)
    assert late.terminate() == 0


async def test_an_engine_with_much_to_read_is_passed_over_by_every_gateway(fleet):
    async with session(fleet.gateways[0].url) as client:
        body = {"model": "m", "prompt": token_ids("long", 130_000), "max_tokens": 1, "stream": True}
        await client.post("/v1/completions", json=body)
        reading = wait_for(
            lambda: [one for one in fleet.values("prefixes") if one["unread_tokens"] > 100_000]
        )
        async with session(fleet.gateways[1].url) as other:
            answers = await asyncio.gather(*(call(other, "POST", CHAT, chat(f"No. {n}.")) for n in range(12)))
    assert reading[0]["engine"] not in engines_of(fleet, [answer["id"] for _, answer in answers])
    wait_for(lambda: all(beat["streams"] == 0 for beat in fleet.values("heartbeats")[-12:]))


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
