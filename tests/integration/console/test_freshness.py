"""What the page shows is still true, or the page says that it cannot know."""

import contextlib
import json
import re
import time

import pytest

from tailrace_schemas.records.ids import new_member_id
from tests.harness import Broker, Stack, get, wait_for
from tests.integration.console.support import KEYS, Inspection, chat_body, client, running


def test_the_cluster_without_kafka(page, tmp_path):
    def age():
        page.look_again()
        return int(re.search(r"This view is (\d+) s old", page.texts("#cluster-note")[0])[1])

    with Broker(tmp_path / "broker") as broker, Stack(broker, tmp_path, "--lanes", 1) as stack:
        gateway = stack.add_gateway("--heartbeat-timeout", 1)
        broker.wait_ready()
        gateway.wait_until(lambda: '"hearing":true' in get(f"{gateway.url}/console/cluster")[1])
        page.browser.get(gateway.url)
        page.wait("#members td:nth-child(2)", "up")
        broker.kill()
        page.wait("#cluster-note", "Kafka is not answering")
        assert page.texts("#health") == ["Kafka is not answering"]
        assert page.texts("#members td:nth-child(2)") == ["unknown"]
        page.wait("#usage-facts", "unknown while Kafka")
        first = age()
        wait_for(lambda: age() > first, "the view to grow older", interval=0.3)
        page.picture("deaf")


@contextlib.contextmanager
def member(stack, role):
    """Yields a function that sends a heartbeat for a process that does not exist."""
    member_id = new_member_id(role, 7)

    def beat(**fields):
        own = {"v": 1, "id": member_id, "role": role, "t": time.time() * 1000}
        stack.produce("heartbeats", json.dumps(own | fields).encode(), partition=0)
        return member_id

    try:
        yield beat
    finally:
        beat(state="gone")


def test_an_engine_shows_its_version_and_what_ails_it(page, keyed):
    page.open(keyed.gateways[1].url)
    with member(keyed, "engine") as beat:

        def row():
            engine_id = beat(backend="vllm", model_version="<b>tuned-2", stuck="No lane.")
            page.look_again()
            return next((text for text in page.texts("#members tr") if engine_id in text), None)

        assert "stuck: No lane. (vllm)<b>tuned-2" in wait_for(row, interval=0.3)


def test_a_key_for_one_model_sees_nothing_of_the_others(keyed, tmp_path):
    (tmp_path / "keys.toml").write_text(f'[ann]\nkey = "{KEYS["ann"]}"\nmodels = ["mine"]\n')
    with (
        keyed.add_gateway("--api-keys-file", tmp_path / "keys.toml") as gateway,
        client(gateway.wait_ready().url, "ann") as http,
        member(keyed, "engine") as other,
        member(keyed, "engine") as shared,
    ):

        def describe():
            ailing = {"model_version": "hidden-1", "stuck": "It cannot load hidden."}
            other(names=["hidden"], **ailing)
            engine_id = shared(names=["hidden", "mine"], adapter_versions={"mine": "mine-1"}, **ailing)
            answer = http.get("/console/cluster")
            return engine_id in answer.text and answer

        answer = wait_for(describe, interval=0.3)
    assert "hidden" not in answer.text
    (engine,) = (one for one in answer.json()["members"] if one["role"] == "engine")
    assert (engine["names"], engine["model_version"], bool(engine["stuck"])) == (["mine"], "mine-1", True)


def test_a_stream_that_waits_for_a_slot_and_then_for_an_engine(page, keyed, script_model):
    def ask():
        body = chat_body(None, 100, max_tokens=10_000, stream=True, model="narrow")
        return http.stream("POST", "/v1/chat/completions", json=body)

    def load():
        members = http.get("/console/cluster").json()["members"]
        return [(one["streams"], one["waiting"]) for one in members if one["names"] == ["narrow"]]

    def acceptances(response):
        marks = Inspection(http, response.headers["Tailrace-Stream-Id"]).marks
        return [mark for mark in marks if mark["type"] == "accepted"]

    flags = ("--engine", "script", "--served-model-name", "narrow", "--max-num-seqs", 1)
    url = keyed.gateways[1].url
    with keyed.add_engine("--model", script_model, *flags) as engine, client(url) as http:
        engine.wait_ready()
        wait_for(lambda: "narrow" in http.get("/console/cluster").json()["models"])
        with ask() as first, ask() as second:
            stream_id = second.headers["Tailrace-Stream-Id"]
            page.open(url).inspect(stream_id)
            page.wait("#state", "waiting")
            page.wait("#marks", "Waiting for a slot")
            wait_for(lambda: load() == [(1, 1)], "one choice to run, and one to wait")
            first.close()
            page.wait("#state", "running")
            engine.kill()
            page.wait("#state", "stalled")
            assert "is not heard from" in page.texts("#marks")[0]
        page.wait("#state", "cancelled")
        assert [mark["waits"] for mark in acceptances(first)] == [False]
        waiting, started = acceptances(second)
    record = keyed.metrics_record(stream_id)
    assert (waiting["waits"], started["waits"]) == (True, False)
    assert record["queue_ms"] == pytest.approx(started["t"] - record["started_at_ms"], abs=0.01)
    assert page.timing("Queued") == pytest.approx(record["queue_ms"], abs=5.1)


def test_a_deleted_response_vanishes_on_every_gateway(page, keyed):
    body = {"model": "m", "input": "Hi", "engine_options": {"text": "Kept"}}
    with keyed.add_gateway() as gateway, client(gateway.url) as there, client(keyed.gateways[1].url) as here:
        stream_id = here.post("/v1/responses", json=body).json()["id"]
        page.open(keyed.gateways[1].url).inspect(stream_id)
        page.wait("#state", "completed")
        gateway.wait_ready()
        there.delete(f"/v1/responses/{stream_id}").raise_for_status()
        assert here.get(f"/console/streams/{stream_id}").status_code == 404
        gateway.terminate()
    page.wait("#problem", "has been deleted")
    assert page.texts(".token, .clean, #facts dd") == []
    with client(keyed.url, "bob") as bob:
        assert bob.get(f"/console/streams/{stream_id}/deleted").json() == {"deleted": False}


def test_a_stream_that_is_not_kept_can_be_deleted_while_it_is_followed(keyed, ann):
    with running(ann) as stream_id, ann.stream("GET", f"/console/streams/{stream_id}") as following:
        keyed.sql("INSERT INTO deleted_streams (id, deleted_ms) VALUES (:id, :t)", id=stream_id, t=2**50)
        assert json.loads(following.read().splitlines()[-1]) == {"type": "end", "limit": "deleted"}
    assert ann.get(f"/console/streams/{stream_id}").status_code == 404
