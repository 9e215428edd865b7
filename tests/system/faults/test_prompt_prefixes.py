"""A request names an earlier one as the start of its prompt, so that only its new tokens go to Kafka."""

import json
import random

import pytest

from tailrace_schemas.records.job import unpack_tokens
from tests.harness import Stack, run, wait_for
from tests.harness.tiny_model import make_tokenizer, write_model
from tests.integration.api.helpers import http_client
from tests.system.faults.audit import gauge
from tests.system.faults.stacks import QUICK, busiest, restore

KEYS = {team: f"{team}-" + "k" * 24 for team in ("mill", "weir")}
BLOCK = 128


@pytest.fixture(scope="module")
def _site(broker, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefixes")
    model = write_model(folder / "model", make_tokenizer())
    (folder / "keys.toml").write_text("".join(f'[{team}]\nkey = "{key}"\n' for team, key in KEYS.items()))
    with Stack(broker, folder, *QUICK) as stack:
        stack.add_gateway("--api-keys-file", folder / "keys.toml", "--routing", "conversation")
        stack.add_pipeline()
        for _ in range(2):
            stack.add_script_engine(model, "--script-cache-tokens", 1_000_000)
        yield stack


@pytest.fixture
def site(_site):
    return restore(_site)


def tokens(seed, length):
    rng = random.Random(seed)
    return [rng.randrange(256) for _ in range(length)]


def body(prompt, **fields):
    return {"model": "m", "prompt": prompt, "max_tokens": 1, **fields}


def client(site, team="mill"):
    http = http_client(site.url)
    http.headers["Authorization"] = f"Bearer {KEYS[team]}"
    return http


def complete(site, prompt, team="mill", **fields):
    with client(site, team) as http:
        return http.post("/v1/completions", json=body(prompt, **fields)).raise_for_status().json()


def records(site, *ids):
    """The streams' records in `requests`, as bytes."""
    found = {json.loads(one.value).get("opened", {}).get("id"): one.value for one in site.records("requests")}
    return [found[one] for one in ids]


def prefix_of(site, answer):
    (record,) = records(site, answer["id"])
    return json.loads(record).get("prefix")


def test_ten_times_the_turns_write_at_most_25_times_the_bytes(site):
    ids = [complete(site, tokens("turns", 200 * turn))["id"] for turn in range(1, 101)]
    written = records(site, *ids)
    assert sum(map(len, written)) <= 25 * sum(map(len, written[:10]))

    # The gateway's heartbeats keep the last whole prompt from being trimmed.
    whole = [record for record in written if not json.loads(record).get("prefix")][-1]
    (needed,) = [{str(one.partition): one.offset} for one in site.records("requests") if one.value == whole]
    wait_for(lambda: any(beat.get("prefix_offsets") == needed for beat in site.values("heartbeats")))


def test_the_engine_gets_the_whole_prompt_when_a_history_grows_or_is_edited(site, tmp_path):
    first = tokens("edited", 3000)
    grown, edited = first + tokens("more", 500), first[:2000] + tokens("other", 700)
    earlier = complete(site, first)
    for prompt, shared in ((grown, 3000), (edited, 2000), (edited, 2700), (edited[:1500], 1500)):
        answer = complete(site, prompt, prompt_logprobs=0)
        assert [int(*row) for row in answer["choices"][0]["prompt_logprobs"][1:]] == prompt[1:]
        (record,) = map(json.loads, records(site, answer["id"]))
        assert (record["prefix"]["id"], record["prefix"]["tokens"]) == (earlier["id"], shared)
        assert unpack_tokens(record["job"]["prompts"][0]).tolist() == prompt[shared:]
        earlier = answer

    site.metrics_record(earlier["id"])
    file = tmp_path / "recording.jsonl"
    assert run("record", earlier["id"], "--prompts", "-o", file, *site.kafka_flags).returncode == 0
    (job,) = [line["request"]["job"] for line in map(json.loads, file.open()) if line.get("request")]
    assert unpack_tokens(job["prompts"][0]).tolist() == edited[:1500]


def test_only_a_request_of_the_same_team_user_and_salt_is_named(site):
    prompt, ann = tokens("private", 2000), {"user": "ann", "prompt_cache_key": "shared"}
    first = complete(site, prompt, **ann)
    for other in ({"team": "weir"}, {"user": "bob"}, {"user": None}, {"cache_salt": "pepper"}):
        assert prefix_of(site, complete(site, prompt, **ann | other)) is None
    assert prefix_of(site, complete(site, prompt, **ann))["id"] == first["id"]


def test_a_stream_moves_with_its_whole_prompt(site):
    for length in (2000, 2500, 3000):
        complete(site, tokens("moved", length))
    prompt, options = tokens("moved", 3500), {"text": "tide " * 20, "step_ms": 50}
    with (
        client(site) as http,
        http.stream(
            "POST", "/v1/completions", json=body(prompt, max_tokens=500, stream=True, engine_options=options)
        ) as response,
    ):
        chunks = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))
        first = next(chunks)
        wait_for(lambda: gauge(busiest(site, "engines"), "tailrace_engine_choices"), "the engine's gauge")
        busiest(site, "engines").kill()
        assert "".join(chunk["choices"][0]["text"] for chunk in [first, *chunks]) == options["text"]
    assert prefix_of(site, first)["tokens"] == 3000
    assert site.metrics_record(first["id"])["attempts"] == 2
    # The engine that is left had never seen this prompt, and now has it in its cache.
    again = complete(site, prompt)
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == len(prompt) // BLOCK * BLOCK


def test_at_a_retention_of_zero_every_prompt_is_whole(site):
    prompt = tokens("forgotten", 2000)
    complete(site, prompt)
    assert prefix_of(site, complete(site, prompt))
    assert run("topics", "--set-retention", "--retention-hours", 0, *site.kafka_flags).returncode == 0

    def is_whole():
        # An open stream keeps its request in the log.
        endless = body(prompt, max_tokens=500, stream=True, engine_options={"step_ms": 200})
        with (
            client(site) as http,
            http.stream("POST", "/v1/completions", json=endless) as response,
        ):
            lines = response.iter_lines()
            return prefix_of(site, json.loads(next(lines)[6:])) is None

    wait_for(is_whole, "the gateway to learn of the retention", interval=1)
    assert is_whole() and is_whole()
