"""A team's prompts are cached for that team alone, whichever process starts them."""

import json

import httpx
import pytest

from tests.harness.calls import CHAT, chat
from tests.harness.waiting import TIMEOUT
from tests.integration.api.helpers import openai_client, unique
from tests.integration.dispatch.batches import ended, finished, line, results, submit


@pytest.fixture
def prompt():
    return f"{unique()} " + "The water runs over the weir. " * 60


def cached(fleet, team, body, path=CHAT, gateway=0):
    url, headers = fleet.gateways[gateway].url + path, {"x-api-key": f"sk-{team}"}
    answer = httpx.post(url, json=body, headers=headers, timeout=TIMEOUT, trust_env=False)
    return fleet.metrics_record(answer.json()["id"])["cached_tokens"]


@pytest.mark.parametrize("path", [CHAT, "/v1/messages", "/v1/completions", "/v1/responses"])
def test_only_the_same_team_or_cache_group_finds_a_prompt_cached(fleet, prompt, path):
    body = {
        "/v1/completions": {"model": "m", "prompt": prompt, "max_tokens": 1},
        "/v1/responses": {"model": "m", "input": prompt, "max_output_tokens": 16},
    }.get(path, chat(prompt, max_tokens=1))
    # The twins' group is called `ann`, as a team is.
    assert [cached(fleet, team, body, path) for team in ("ann", "bob", "left-twin")] == [0, 0, 0]
    assert all(cached(fleet, team, body, path, gateway=1) > 256 for team in ("ann", "right-twin"))


def test_queued_work_shares_the_cache_of_its_own_team_and_group(fleet, ann, bob, prompt):
    def cached_in_batch(client):
        batch = ended(client, submit(client, [line("a", body=chat(prompt))]))
        usage = results(client, batch.output_file_id)["a"]["response"]["body"]["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    def cached_in_background(client):
        response = client.responses.create(model="m", input=prompt, background=True, max_output_tokens=16)
        return finished(client, response).usage.input_tokens_details.cached_tokens

    def cached_in_submission(topic):
        fleet.produce(topic, json.dumps(line(name := unique(), body=chat(prompt))).encode())
        return fleet.metrics_record(custom_id=name)["cached_tokens"]

    assert cached(fleet, "ann", chat(prompt)) == 0
    assert cached_in_batch(ann) > 256 and cached_in_background(ann) > 256
    assert cached_in_batch(bob) == cached_in_submission("submissions") == 0
    with openai_client(fleet.url, "sk-left-twin") as twin:
        assert cached_in_background(twin) == 0
    assert cached_in_submission("submissions.right-twin") > 256
