"""The routes under /console/, on a real stack."""

import contextlib
import json
import time

import pytest

from tailrace_gateway.console.inspector import MAX_INSPECTIONS_PER_KEY
from tailrace_gateway.console.timeline import MAX_TOKENS
from tailrace_schemas.records.ids import StreamAddress, new_stream_id, stream_address
from tests.harness import wait_for
from tests.integration.console.support import Inspection, chat, chat_body, client, running


def test_only_the_page_is_public(keyed, ann):
    stream_id = chat(ann, "Private")["id"]
    with client(keyed.url) as nobody:
        page = nobody.get("/")
        assert page.status_code == 200
        assert "default-src 'none'" in page.headers["Content-Security-Policy"]
        assert "unsafe" not in page.headers["Content-Security-Policy"]
        assert nobody.get("/console/cluster").status_code == 401
        assert nobody.get(f"/console/streams/{stream_id}").status_code == 401


def test_cluster(ann):
    def describe():
        cluster = ann.get("/console/cluster").json()
        return len(cluster["members"]) == 5 and cluster

    cluster = wait_for(describe)
    assert (cluster["key_name"], cluster["models"], cluster["lanes"]) == ("ann", ["m"], 3)
    roles = [member["role"] for member in cluster["members"]]
    assert roles == ["engine", "pipeline", "gateway", "gateway", "dispatcher"]
    assert cluster["members"][0]["backend"] == "script"


def test_choices_and_the_jail(ann):
    answer = chat(ann, ["One EN two", "Three END four"], n=2, stop=["END"], logprobs=True)
    seen = Inspection(ann, answer["id"])
    assert seen.raw(0) == "One EN two<|im_end|>"
    assert seen.raw(1).startswith("Three END")
    assert [seen.clean(0), seen.clean(1)] == [choice["message"]["content"] for choice in answer["choices"]]
    jail = [payload["why"] for choice, kind, payload in seen.events if (choice, kind) == (0, "jail")]
    assert jail == ["may begin a stop string", None]
    assert seen.events[-1][2]["usage"]["completion_tokens"] == answer["usage"]["completion_tokens"]
    assert seen.end == {"type": "end", "limit": None}


def test_a_stream_is_shown_only_to_its_key(keyed, ann, bob):
    stream_id = chat(ann, "Private")["id"]
    unknown = ann.get(f"/console/streams/{new_stream_id('chatcmpl-', stream_address(stream_id))}")
    with client(keyed.gateways[1].url) as nobody:
        for other in (bob, nobody):
            refusal = other.get(f"/console/streams/{stream_id}")
            assert (refusal.status_code, refusal.json()) == (404, unknown.json())
        assert ann.get(f"/console/streams/{chat(nobody, 'Open')['id']}").status_code == 404


def test_text_that_names_another_stream_stays_in_its_own(ann, bob):
    with running(ann) as stream_id:
        chat(bob, f"Of Bob: {stream_id}", stop=[stream_id + "!"], user=stream_id)
    seen = Inspection(ann, stream_id)
    assert "Bob" not in seen.raw() + seen.clean()
    assert seen.events[-1][2]["code"] == "cancelled"


def test_a_deleted_response_stays_hidden(ann):
    body = {"model": "m", "input": "Hi", "store": True, "engine_options": {"text": "Kept"}}
    stream_id = ann.post("/v1/responses", json=body).json()["id"]
    assert Inspection(ann, stream_id).clean() == "Kept"
    ann.delete(f"/v1/responses/{stream_id}").raise_for_status()
    assert ann.get(f"/console/streams/{stream_id}").status_code == 404


@pytest.mark.parametrize("address", [None, (0, 0, 0), (2**44 - 1, 0, 0), (0, 1000, 0), (0, 0, 1000)])
def test_impossible_ids(ann, address):
    stream_id = new_stream_id("resp_", StreamAddress(*address)) if address else "nonsense"
    assert ann.get(f"/console/streams/{stream_id}").json()["error"]["code"] == "stream_not_found"


def test_a_long_stream_is_cut(ann):
    body = chat_body(None, max_tokens=MAX_TOKENS + 1000)
    body["engine_options"]["tokens_per_step"] = 64
    seen = Inspection(ann, ann.post("/v1/chat/completions", json=body).json()["id"])
    assert (len(seen.tokens), seen.end["limit"]) == (MAX_TOKENS, "length")


def test_inspections_are_limited_per_key(ann, bob):
    with running(ann) as stream_id:
        path = f"/console/streams/{stream_id}"
        with contextlib.ExitStack() as held:
            for _ in range(MAX_INSPECTIONS_PER_KEY):
                assert held.enter_context(ann.stream("GET", path)).status_code == 200
            assert ann.get(path).status_code == 429
            assert Inspection(bob, chat(bob, "Mine")["id"]).clean() == "Mine"

        def admitted():
            with ann.stream("GET", path) as response:
                return response.status_code == 200

        wait_for(admitted, "readers that left to give up their turns")


def test_repeats_stale_attempts_and_damage(keyed, ann):
    """A lane written by hand, which the real pipeline reads too."""
    model_hash = keyed.records("models")[0].key.decode().partition("#")[0]
    words = ann.post("/tokenize", json={"model": "m", "prompt": "one two three four five"}).json()["tokens"]
    # An id from a gateway whose clock is ahead of the log's.
    t = time.time() * 1000
    stream_id = new_stream_id("chatcmpl-", StreamAddress(int(t + 20_000), 1, 2))

    def entry(kind, **fields):
        return {"type": kind, "t": t, "id": stream_id, **fields}

    def step(attempt, position, tokens):
        return {"type": "step", "t": t, "engine": None, "rows": [[stream_id, attempt, 0, position, tokens]]}

    opened = entry("opened", api="chat", model="m", model_hash=model_hash, prompt_tokens=1, deadline=t + 1e6)
    opened |= {"key_name": "ann", "request": {"lane": 0, "offset": 0}}
    entries = [
        *(opened, opened | {"key_name": "bob"}),
        *(step(0, 0, words[:2]), step(0, 0, words[:2])),
        # After a gap, nothing of the attempt counts.
        *(step(0, 3, words[3:4]), step(0, 2, words[4:])),
        *(entry("fenced", attempt=0, engine="engine-7-0", reason="gap"),) * 2,
        *(step(0, 2, words[:1]), entry("failed", attempt=0, error={"code": "late", "message": ""})),
        *(entry("unheard-of"), 7, step(1, 2, words[2:])),
        entry("ended", attempt=1, choice=0, position=5, reason="length"),
    ]
    keyed.produce("tokens", b"not JSON: " + stream_id.encode(), partition=1)
    keyed.produce("tokens", json.dumps({"v": 1, "entries": entries}).encode(), partition=1)
    keyed.metrics_record(stream_id)
    seen = Inspection(ann, stream_id)
    assert seen.raw() == seen.clean() == "one two three four five"
    assert [mark["type"] for mark in seen.marks] == ["dropped", "dropped", "fenced", "dropped"]
    assert seen.marks[2]["positions"] == {"0": 2}
