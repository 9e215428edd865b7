"""Output rules, on every API and by every way out."""

import csv
import json
import re

import pytest

from tests.harness import get, run, wait_for
from tests.harness.browsers import open_browser
from tests.harness.calls import CHAT, chat, content
from tests.integration.api.helpers import CHAT_TIDE, body_for, call, openai_client, sse
from tests.integration.console.pages import Page
from tests.integration.console.support import Inspection
from tests.integration.dispatch.batches import ended, finished, line, submit, texts
from tests.integration.guards.support import APIS, streamed

# No id, time or count has these digits.
CARD = "".join(chr(0xFF10 + int(digit)) for digit in "4" + "1" * 15)
SAID, SHOWN = f"水 is {CARD}, ok", "水 is [card], ok"


def assert_no_card(text):
    assert not re.search("[\uff10-\uff19]|\\\\uff1", text)


@pytest.mark.parametrize("api", APIS)
def test_a_match_is_redacted_in_content_reasoning_and_arguments(guarded, api):
    escaped = call(port=CARD).replace(CARD, json.dumps(CARD)[1:-1])
    text = SAID if api == "completions" else f"<think>{SAID}</think>{SAID}{escaped}"
    events, stream_id, shown, _ = streamed(guarded.url, "output", api, text, tools=True)
    assert shown == SHOWN
    assert_no_card(events)
    hits = {"card": 1} if api == "completions" else {"card": 3, "watched": 1}
    assert guarded.metrics_record(stream_id)["guard_hits"] == hits


@pytest.mark.parametrize("api", APIS)
def test_a_block_sends_the_text_before_it_and_stops_the_engine(guarded, api):
    options = {"text": "Its name is PROJEKT  Réiher" + " and so on" * 200, "step_ms": 5}
    events, stream_id, shown, reason = streamed(guarded.url, "output", api, "", engine_options=options)
    assert (shown, reason) == ("Its name is ", "refusal" if api == "messages" else "content_filter")
    assert "PROJ" not in events
    record = guarded.metrics_record(stream_id)
    assert (record["finish_reason"], record["guard_hits"]) == ("content_filter", {"codename": 1})
    assert record["completion_tokens"] < 20


def test_another_team_has_no_rules(guarded):
    _, stream_id, shown, _ = streamed(guarded.url, "free", "chat", f"{SAID} water")
    assert (shown, guarded.metrics_record(stream_id)["guard_hits"]) == (f"{SAID} water", {})


@pytest.mark.parametrize("stream", [False, True])
def test_logprobs_and_token_ids(as_team, stream):
    http, fields = (
        as_team("output"),
        {"engine_options": {"text": SAID}, "return_token_ids": True, "stream": stream},
    )
    response = http.post("/v1/completions", json=body_for("/v1/completions", 99, logprobs=0, **fields))
    bodies = (
        [event.json for event in sse(response) if event.data != "[DONE]"] if stream else [response.json()]
    )
    choices = [body["choices"][0] for body in bodies]
    ids = [token for choice in choices for token in choice.get("token_ids") or ()]
    assert http.post("/detokenize", json={"model": "m", "tokens": ids}).json()["prompt"] == "水 is , ok"
    lists = [choice["logprobs"] for choice in choices if choice["logprobs"]]
    assert (lists[-1]["tokens"][-1], lists[-1]["text_offset"][-1]) == (" ok", SHOWN.index(" ok"))


def test_constrained_content_stays_json(as_team):
    body = chat(text='{"a": 4111111111111111}', response_format={"type": "json_object"})
    message = as_team("output").post(CHAT, json=body).json()["choices"][0]["message"]
    assert json.loads(message["content"]) == {"a": "[card]"}


def test_an_error_and_a_cancel_drop_what_is_held(as_team):
    http, body = as_team("output"), chat(text=SAID, stream=True)
    failing = http.post(CHAT, json=body | {"engine_options": {"text": SAID, "fail_after": 20}})
    assert content(failing.content.rpartition(b'data: {"error')[0]) == "水 is "

    slow = body | {"engine_options": {"text": f"It is {CARD * 2}", "step_ms": 100}}
    with http.stream("POST", CHAT, json=slow, headers={"Tailrace-Resumable": "true"}) as response:
        stream_id, events = response.headers["X-Request-Id"], sse(response)
        next(event for event in events if '" "' in event.data)
        http.post(f"/console/streams/{stream_id}/cancel").raise_for_status()
        assert_no_card("".join(event.data for event in events))
    resumed = http.get(f"/v1/streams/{stream_id}").content
    assert content(resumed.rpartition(b'data: {"error')[0]) == "It is "


def test_stored_and_queued_answers(guarded):
    with openai_client(guarded.url, "output") as sdk:
        said = {"model": "m", "input": "Go", "extra_body": {"engine_options": {"text": SAID}}}
        stored, queued = sdk.responses.create(**said), sdk.responses.create(**said, background=True)
        batch = submit(sdk, [line("a", text=SAID)])
        assert sdk.responses.retrieve(stored.id).output_text == finished(sdk, queued).output_text == SHOWN
        assert texts(sdk, ended(sdk, batch)) == {"a": SHOWN}


def test_the_console_shows_what_each_guard_did_and_no_token(guarded, as_team):
    http = as_team("output")
    stream_id = http.post(CHAT, json=chat(text=f"{SAID} tide Projekt Reiher", tools=[CHAT_TIDE])).json()["id"]
    inspection = Inspection(http, stream_id)
    assert {tuple(token[2:]) for token in inspection.tokens} == {(None, None)}
    with open_browser() as browser:
        page = Page(browser)
        page.emulate(1280, 900, "light")
        page.open(guarded.url, "output").inspect(stream_id)
        page.wait("#state", "completed")
        page.picture("guards")
        assert [text.partition(",")[0] for text in page.texts(".guards span")] == [
            "card redacted a match",
            "watched flagged a match",
            "codename ended the answer",
        ]
        assert_no_card(browser.page_source)


def test_hits_reach_prometheus_and_the_exports(guarded):
    _, stream_id, _, _ = streamed(guarded.url, "output", "chat", SAID)
    guarded.metrics_record(stream_id)
    exported = run("metrics", *guarded.kafka_flags, "--outcome", "guarded", "--format", "csv").stdout
    rows = {row["request_id"]: row for row in csv.DictReader(exported.splitlines())}
    assert json.loads(rows[stream_id]["guard_hits"]) == {"card": 1}
    counted = re.compile(r'tailrace_guard_hits_total{rule="card"} [1-9]')
    wait_for(lambda: counted.search(get(f"{guarded.pipelines[0].url}/metrics")[1]))


@pytest.mark.parametrize("api", APIS)
def test_repetition_detection(guarded, api):
    asked = {"max_pattern_size": 3, "min_count": 4}
    _, _, shown, reason = streamed(guarded.url, "free", api, "So" + " la di" * 50, repetition_detection=asked)
    assert shown == "So" + " la di" * 4
    assert reason == {"responses": "max_output_tokens", "messages": "max_tokens"}.get(api, "length")


def test_a_loop_rule_is_only_a_default(guarded, as_team):
    assert streamed(guarded.url, "output", "chat", " la" * 150)[2:] == (" la" * 96, "length")
    assert streamed(guarded.url, "output", "chat", " la" * 150, repetition_detection={})[3] == "stop"
    refusal = as_team("free").post(CHAT, json=chat(repetition_detection={"max_pattern_size": 3}))
    assert refusal.status_code == 400 and "min_count" in refusal.text


def test_parse_and_replay_try_rules_with_no_server(guarded, tmp_path):
    (rules := tmp_path / "rules.toml").write_text('[card]\ndetect = "card"')
    parsed = run("parse", "--guards-file", rules, input=json.dumps({"chunks": list(SAID)}))
    assert json.loads(parsed.stdout).items() >= {"content": SHOWN, "guard_hits": {"card": 1}}.items()

    _, stream_id, _, _ = streamed(guarded.url, "free", "chat", SAID)
    assert run("record", *guarded.kafka_flags, stream_id, "-o", tmp_path / "a.jsonl").returncode == 0
    explained = run("replay", tmp_path / "a.jsonl", "--guards-file", rules, "--explain").stdout
    assert "guards hold 16 characters" in explained and 'guard "card": redact' in explained
