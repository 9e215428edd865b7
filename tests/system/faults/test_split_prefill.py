"""A prefill engine reads long prompts for a decode engine, and either dies."""

import random
import uuid

import pytest

from tests.harness import Stack, run, wait_for
from tests.harness.tiny_model import make_tokenizer, write_model
from tests.integration.console.support import Inspection, client
from tests.system.faults.audit import assert_unharmed, gauge
from tests.system.faults.clients import Clients
from tests.system.faults.scripts import make_scripts, words
from tests.system.faults.stacks import QUICK, restore

CACHE = ("--script-cache-tokens", 100_000)
TAKEN = "tailrace_engine_hand_overs_total"


@pytest.fixture(scope="module")
def _split(broker, tmp_path_factory):
    folder = tmp_path_factory.mktemp("split")
    model = write_model(folder / "model", make_tokenizer())
    with Stack(broker, folder, *QUICK) as stack:
        stack.add_gateway("--split-prefill-tokens", 300)
        stack.add_pipeline()
        stack.add_script_engine(model, *CACHE, "--role", "prefill", "--script-prefill-rate", 4000)
        stack.add_script_engine(model, *CACHE, "--role", "decode")
        yield stack


@pytest.fixture
def split(_split):
    return restore_both(_split)


def restore_both(stack):
    """A gateway counts a new engine a moment before it sends it work."""
    restore(stack)
    wait_for(lambda: complete(stack, tokens(uuid.uuid4().hex, 400))["prefill_engine"], "a hand-over")
    return stack


def complete(stack, prompt, **fields):
    """Returns the request's metrics record."""
    body = {"model": "m", "prompt": prompt, "max_tokens": 5, **fields}
    with client(stack.url) as http:
        answer = http.post("/v1/completions", json=body).raise_for_status().json()
    record = stack.metrics_record(answer["id"])
    assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == record["cached_tokens"]
    return record


def tokens(seed, length):
    return random.Random(seed).choices(range(256), k=length)


def test_only_a_long_uncached_prompt_of_one_choice_is_handed_over(split):
    first = complete(split, tokens("a", 2000))
    assert first["prefill_engine"] not in (None, first["engine"])
    assert (first["attempts"], first["cached_tokens"], first["completion_tokens"]) == (1, 0, 5)

    def is_cached():
        record = complete(split, [*tokens("a", 2000), 1])
        return not record["prefill_engine"] and record

    again = wait_for(is_cached, "the gateway to learn of the decode engine's cache")
    assert (again["engine"], again["cached_tokens"]) == (first["engine"], 1920)
    longer = complete(split, tokens("a", 3000))
    assert (longer["prefill_engine"], longer["cached_tokens"]) == (first["prefill_engine"], 1920)

    others = [
        complete(split, tokens("b", 299)),
        complete(split, tokens("c", 400), n=2),
        complete(split, tokens("d", 400), prompt_logprobs=0),
    ]
    assert all(not one["prefill_engine"] and one["engine"] != first["prefill_engine"] for one in others)
    assert gauge(split.engines[0], "tailrace_engine_tokens_total") == 0
    assert gauge(split.pipelines[0], "tailrace_migrations_total") == 0


def test_the_console_and_a_replay_understand_a_hand_over(split, tmp_path):
    stream_id, file = complete(split, tokens("e", 400))["request_id"], tmp_path / "split.jsonl"
    with client(split.url) as http:
        (fence,) = [mark for mark in Inspection(http, stream_id).marks if mark["type"] == "fenced"]
    assert fence["reason"] == "prefilled" and "hand_over" not in fence
    assert run("record", stream_id, "-o", file, *split.kafka_flags).returncode == 0
    assert "prefilled" in file.read_text()
    for flags in ([], split.kafka_flags):
        assert run("replay", file, "--check", *flags).returncode == 0


def test_nothing_is_lost_when_either_engine_dies(split):
    prefill, decode = split.engines
    scripts = make_scripts(4, tokens=40)
    for number, script in enumerate(scripts):
        script.body["messages"][0]["content"] = words(random.Random(number), 400)

    def start_all(salt, step_ms=0):
        """With a new salt, no prompt is cached."""
        for script in scripts:
            script.body["cache_salt"] = salt
        return [clients.start(script, step_ms=step_ms) for script in scripts]

    def outcomes(calls):
        records = assert_unharmed(clients)
        return {(bool(records[call]["prefill_engine"]), records[call]["attempts"]) for call in calls}

    with Clients(split) as clients, client(split.url) as http:
        # With no prefill engine, the decode engine reads the prompts. All later answers must equal these.
        prefill.terminate()
        wait_for(lambda: gauge(split.gateways[0], "tailrace_live_members") == 3, "the gateway to notice")
        for call in (calls := start_all("alone")):
            call.script.expected = call.wait().answer
        assert outcomes(calls) == {(False, 1)}

        # The prefill engine dies while the prompts wait behind a long one.
        restore_both(split)
        body = {"model": "m", "prompt": tokens("long", 120_000), "stream": True}
        with http.stream("POST", "/v1/completions", json=body):
            calls = [call.wait_started(1) for call in start_all("prefill dies")]
            prefill.kill()
        assert outcomes(calls) == {(False, 2)}

        # The decode engine dies after the hand-overs, and for a while only the prefill engine runs.
        restore_both(split)
        before, calls = gauge(decode, TAKEN), start_all("decode dies", step_ms=100)
        wait_for(lambda: gauge(decode, TAKEN) == before + len(calls), "the hand-overs")
        decode.kill()
        wait_for(lambda: "waiting for a decode engine" in http.get("/ready").text, "the gateway to notice")
        assert http.get("/v1/models").json()["data"] == []
        decode.restart()
        assert outcomes(calls) == {(True, 2)}
        assert gauge(decode, TAKEN) == gauge(prefill, "tailrace_engine_tokens_total") == 0
