"""Aliases and weights."""

import asyncio
import os
from collections import Counter

import pytest

from tests.harness import get, wait_for
from tests.harness.calls import CHAT, call, chat, session
from tests.integration.api.helpers import APIS, body_for, openai_client
from tests.integration.dispatch.batches import ended, finished, line, results, submit
from tests.integration.rollouts.support import ROUTES, ask, change_routes

SYSTEM = {"role": "system", "content": "You answer questions about tides, and nothing else. " * 8}


async def versions(site, conversations, turn):
    """The version that answers a turn of each conversation. Half of them share a `prompt_cache_key`."""
    limit = asyncio.Semaphore(100)

    async def one(number):
        messages = [SYSTEM, {"role": "user", "content": f"When is high water in port {number}?"}]
        messages += [
            {"role": "assistant", "content": "At six."},
            {"role": "user", "content": "And then?"},
        ] * turn
        body = chat(messages, text="At", prompt_cache_key="tides" if number % 2 else None)
        async with limit:
            status, answer = await call(client, "POST", CHAT, body)
        assert (status, answer.get("model")) == (200, "m"), answer
        return answer["system_fingerprint"]

    async with session(site.url, "ann") as client:
        return await asyncio.gather(*map(one, conversations))


def records(site, answers):
    return [site.metrics_record(answer.raise_for_status().json()["id"]) for answer in answers]


def test_models_lists_the_routes_that_a_key_can_use(http):
    def listed(key):
        return [model["id"] for model in http.get("/v1/models", headers={"x-api-key": key}).json()["data"]]

    assert listed("ann") == ["even", "half-down", "m", "next", "orphan", "shadowed", "twins"]
    assert (listed("narrow"), listed("aliased")) == (["even", "half-down", "m", "shadowed"], [])
    assert http.get("/v1/models/twins").json()["id"] == "twins"


@pytest.mark.parametrize("path", APIS)
def test_a_target_without_an_engine_leaves_its_share_to_those_with_a_weight(site, http, path):
    answer = http.post(path, json=body_for(path, model="half-down"))
    (record,) = records(site, [answer])
    assert answer.json()["model"] == record["route"] == "half-down"
    assert (record["model"], record["model_version"]) == ("m", "v2")


def test_a_route_without_any_engine_is_unavailable(http):
    answer = ask(http, "down")
    assert (answer.status_code, answer.json()["error"]["code"]) == (503, "no_engine")


def test_a_key_needs_both_the_route_and_the_target(site, http):
    answers = [ask(http, "even", "narrow", f"Port {number}") for number in range(12)]
    assert {answer.json()["system_fingerprint"] for answer in answers} == {"v1"}
    assert ask(http, "twins", "narrow").status_code == 404
    refusal = ask(http, "even", "aliased")
    assert refusal.status_code == 404 and "may use none of the models" in refusal.text


def test_guards_and_prices_of_both_the_route_and_the_target_apply(site, http):
    by_version = {}
    for number in range(12):
        answer = ask(http, "even", "bob", f"An otter in port {number}", text="A heron, an otter.")
        by_version[answer.json()["system_fingerprint"] == "v1"] = answer
    answers = by_version[True], by_version[False]
    texts = [answer.json()["choices"][0]["message"]["content"] for answer in answers]
    assert texts == ["A [by-route], an otter.", "A [by-route], an [by-target]."]
    of_m, of_next = records(site, answers)
    assert (of_m["guard_hits"]["by-target"], of_next["guard_hits"]["by-target"]) == (1, 2)
    assert (of_m["cost"], of_next["cost"]) == (2 * of_m["prompt_tokens"], of_next["prompt_tokens"])


def test_token_ids_go_to_the_target_that_tokenize_uses(http):
    tokens = http.post("/tokenize", json={"model": "even", "prompt": "High water"}).json()["tokens"]
    body = {"model": "even", "prompt": tokens, "echo": True, "max_tokens": 1}
    for _ in range(10):
        assert http.post("/v1/completions", json=body).json()["choices"][0]["text"].startswith("High water")


def test_queued_work_follows_routes(site, http):
    client = openai_client(site.url, "ann")
    lines = [line(str(number), model="even", prompt=f"Port {number}") for number in range(12)]
    batch = ended(client, submit(client, [*lines, line("mirrored", model="twins")]))
    bodies = {name: one["response"]["body"] for name, one in results(client, batch.output_file_id).items()}
    assert site.metrics_record(mirror_of=bodies.pop("mirrored")["id"])["batch_id"] is None
    assert [body["model"] for body in bodies.values()] == ["even"] * 12
    assert len({body["system_fingerprint"] for body in bodies.values()}) == 2

    response = finished(
        client, client.responses.create(model="twins", input="Hi", background=True, max_output_tokens=4)
    )
    assert (response.model, site.metrics_record(response.id)["model_version"]) == ("twins", "v1")
    assert site.metrics_record(mirror_of=response.id)["model_version"] == "v2"


async def test_weights_hold_and_a_change_moves_only_what_it_must_and_fails_nothing(site, http):
    first = await versions(site, range(2000), turn=0)
    # These bounds are three standard deviations.
    assert 71 <= first.count("v2") <= 129 and 30 <= first[1::2].count("v2") <= 70
    going_on = [n for n in range(2000) if n < 300 or first[n] == "v2" or os.environ.get("SLOW_TESTS")]
    assert await versions(site, going_on, turn=1) == [first[n] for n in going_on]

    change = asyncio.create_task(asyncio.to_thread(change_routes, site, ROUTES.replace("= 5 }", "= 95 }")))
    try:
        while not change.done():
            await versions(site, range(10), turn=2)
        await change
        moves = Counter(zip(first, await versions(site, range(200), turn=3), strict=False))
    finally:
        change_routes(site, ROUTES)
    assert not moves["v2", "v1"] and 79 <= moves["v1", "v1"] <= 121


def test_a_bad_file_leaves_the_old_routes_in_force(site, http):
    (site.folder / "routes.toml").write_text("[twins]\ntargets = { m = -1 }")
    try:
        wait_for(lambda: "tailrace_bad_routes_file 1.0" in get(f"{site.url}/metrics")[1])
        assert "Keeping the old routes" in site.gateways[0].log
        assert ask(http, "half-down").json()["system_fingerprint"] == "v2"
    finally:
        change_routes(site, ROUTES)
