"""Mirrored requests, comparing them, and erasing them."""

import contextlib
import json
from datetime import UTC, datetime

import pytest
from tokenizers import Tokenizer

from tailrace_schemas.records.job import unpack_tokens
from tests.harness import wait_for
from tests.harness.calls import CHAT, chat
from tests.integration.api.helpers import APIS, CHAT_TIDE, body_for, call
from tests.integration.rollouts.support import answer_id, drawn, job_of


def prompt_of(site, record, model):
    (prompt,) = job_of(site, record["request_id"])["job"]["prompts"]
    return Tokenizer.from_file(str(model / "tokenizer.json")).decode(unpack_tokens(prompt).tolist())


@pytest.mark.parametrize("path", APIS)
def test_every_api_is_mirrored_with_redactions_and_the_candidates_tokenizer(site, http, candidate, path):
    body = json.dumps(body_for(path, model="shadowed")).replace("igh water", "igh water, ann@example.com,")
    answer = http.post(path, json=json.loads(body)).raise_for_status().json()
    record = site.metrics_record(mirror_of=answer["id"])
    expected = {"model": "next", "route": "shadowed", "status": "completed", "service_tier": "batch"}
    assert expected.items() <= record.items()
    assert "igh water, [mail]," in prompt_of(site, record, candidate)
    assert not site.sql("SELECT id FROM streams WHERE id = :id", id=record["request_id"])


def test_a_mirror_has_the_earlier_turns(site, http, candidate):
    first = http.post("/v1/responses", json=body_for("/v1/responses")).json()
    body = body_for("/v1/responses", model="shadowed", input="And low?", previous_response_id=first["id"])
    record = site.metrics_record(mirror_of=http.post("/v1/responses", json=body).json()["id"])
    prompt = prompt_of(site, record, candidate)
    assert "High water?" in prompt and "And low?" in prompt


def test_a_mirror_costs_its_team_nothing(site, http):
    ids = []
    for _ in range(3):
        ids.append(answer_id(http, "shadowed", "thrifty", user="zoe"))
        record = site.metrics_record(mirror_of=ids[-1])
        assert (record["key_name"], record["user"], record["cost"]) == (None, None, None)
    counted = "SELECT id FROM usage WHERE is_counted AND team = 'thrifty'"
    wait_for(lambda: len(site.sql(counted)) == 3)
    assert not site.sql("SELECT id FROM usage WHERE id LIKE 'mirror%'")
    tokens = sum(one["prompt_tokens"] + one["completion_tokens"] for one in map(site.metrics_record, ids))
    assert [tuple(row) for row in site.sql("SELECT tokens FROM spending WHERE team = 'thrifty'")] == [
        (tokens,)
    ]


def test_what_is_not_mirrored(site, http):
    unstored = body_for("/v1/responses", model="shadowed", store=False)
    ids = [answer_id(http, "shadowed", store=False), http.post("/v1/responses", json=unstored).json()["id"]]
    for outcome, route, key, fields in (
        ("no_engine", "orphan", "ann", {}),
        ("not_allowed", "shadowed", "narrow", {}),
        ("unguarded", "shadowed", "bob", {}),
        ("token_ids", "shadowed", "ann", {"logit_bias": {"7": 1}}),
    ):
        ids.append(answer_id(http, route, key, **fields))
        wait_for(lambda route=route, outcome=outcome: drawn(site, route, outcome) == 1, outcome)
    site.metrics_record(mirror_of=answer_id(http, "shadowed"))
    assert not [
        record for record in site.records("tokens") for one in ids if f'of":"{one}'.encode() in record.value
    ]


def test_compare_sets_pairs_side_by_side(site, http, cli):
    def compare(*models):
        result = cli("compare", *models, *site.kafka_flags, "--since", since)
        return result.code, [" ".join(line.split()) for line in (result.out + result.err).splitlines()]

    since = datetime.now(UTC).isoformat()
    ids = [
        answer_id(http, "twins", tools=[CHAT_TIDE], text=call(port="Cork")),
        answer_id(http, "twins", tools=[CHAT_TIDE], text=call(port="Cork")[:-16]),
        answer_id(http, "twins", max_tokens=1),
        answer_id(http, "shadowed"),
        answer_id(http, "shadowed", prompt="Too long for the candidate. " * 100),
    ]
    pairs = [(site.metrics_record(one), site.metrics_record(mirror_of=one)) for one in ids]
    assert pairs[0][0]["calls_digest"] == pairs[0][1]["calls_digest"] is not None

    code, lines = compare("m@v2", "m@v1")
    assert (code, lines[0]) == (0, "3 pairs m@v2 m@v1")
    assert {"failed 0 0", "length 1 1", "broken calls 1 1"} <= set(lines)
    assert lines[-1] == "The tool calls are equal in 2 of the 2 pairs with any."
    code, lines = compare("m", "next")
    assert lines[:4] == [
        "2 pairs m next",
        "failed 0 1",
        "context_length_exceeded 0 1",
        "completed by both 1 1",
    ]
    code, (error,) = compare("m", "absent")
    assert code == 2 and "This range has pairs of m@v1 with m@v2" in error


def test_a_slow_candidate_gets_few_mirrors_and_erasing_reaches_them(site, http, erase):
    def begin(key, **fields):
        body = chat(model="shadowed", text=None, step_ms=500, max_tokens=1000, stream=True, **fields)
        response = clients.enter_context(http.stream("POST", CHAT, json=body, headers={"x-api-key": key}))
        readers.append(lines := response.iter_lines())
        return next(json.loads(line[6:])["id"] for line in lines if line.startswith("data: {"))

    def mirrors():
        return {
            one["opened"]["mirror_of"]: one["opened"]["id"]
            for one in site.values("requests")
            if "opened" in one
        }

    with contextlib.ExitStack() as clients:
        readers = []
        ids = [begin("ann"), begin("cleo"), begin("ann", safety_identifier="yan"), begin("ann")]
        wait_for(lambda: mirrors().keys() >= set(ids), "two mirrors for each slot")
    busy = drawn(site, "shadowed", "busy")
    answer_id(http, "shadowed")
    wait_for(lambda: drawn(site, "shadowed", "busy") > busy, "a mirror to be dropped")

    choices = [("--id", ids[0]), ("--key", "cleo"), ("--user", "yan", "--key", "ann"), ("--id", ids[3])]
    for original, choice in zip(ids, choices, strict=True):
        assert set(erase(*choice).out.split()) == {original, mirrors()[original]}
        assert site.metrics_record(mirror_of=original)["error_code"] == "erased"
