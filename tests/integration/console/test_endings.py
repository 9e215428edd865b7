"""The console shows how a request ended for its client, and an error leads to it."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import openai
import pytest

from tailrace_runtime.kafka.reader import SMALL_FETCH_BYTES
from tailrace_schemas.records.ids import stream_address
from tests.harness import wait_for
from tests.integration.api.helpers import (
    APIS,
    ASK,
    CHAT_TIDE,
    anthropic_client,
    body_for,
    openai_client,
    sse,
    unique,
)
from tests.integration.console.support import KEYS, Inspection, chat, chat_body, client
from tests.system.faults.stacks import frozen

CHAT = "/v1/chat/completions"
FAILING = {"fail_after": 3, "step_ms": 1}


def wait_for_engine_to_end(stack, request_id):
    """Returns the stream's id."""

    def ended():
        entries = [entry for frame in stack.values("tokens") for entry in frame["entries"]]
        ids = {entry["id"] for entry in entries if entry.get("x_request_id") == request_id}
        return next((one["id"] for one in entries if one["type"] == "ended" and one["id"] in ids), None)

    return wait_for(ended, "the engine's last token")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", APIS)
def test_an_error_tells_the_stream_id(ann, path, stream):
    body, headers = body_for(path, 99, engine_options=FAILING, stream=stream), {"X-Request-Id": unique()}
    with ann.stream("POST", path, json=body, headers=headers) as response:
        data = [one.data for one in sse(response) if one.data != "[DONE]"][-1] if stream else response.read()
    last = json.loads(data)
    stream_id = last["response"]["id"] if "response" in last else last["error"]["stream_id"]
    assert response.headers["Tailrace-Stream-Id"] == stream_id
    assert response.headers["X-Request-Id"] == response.headers["request-id"] == headers["X-Request-Id"]
    seen = Inspection(ann, stream_id)
    assert seen.opened["x_request_id"] == headers["X-Request-Id"]
    told = seen.end["told"]
    assert (told["code"], told["message"]) == ("engine_error", last.get("response", last)["error"]["message"])
    # An answer that is not streamed has nothing but the error.
    assert told["events"] == (len(seen.events) if stream else 0)


@pytest.mark.parametrize("options", [FAILING, {"step_ms": -1}], ids=["failed", "refused"])
def test_the_sdks_pass_the_stream_id_on(keyed, ann, options):
    asked = {"model": "m", "messages": ASK, "max_tokens": 99, "extra_body": {"engine_options": options}}
    asked["extra_headers"] = {"X-Request-Id": "mine"}
    with openai_client(keyed.url, KEYS["ann"]) as sdk, pytest.raises(openai.APIStatusError) as first:
        sdk.chat.completions.create(**asked)
    with anthropic_client(keyed.url, KEYS["ann"]) as sdk, pytest.raises(anthropic.APIStatusError) as second:
        sdk.messages.create(**asked)
    for error, detail in [(first.value, first.value.body), (second.value, second.value.body["error"])]:
        assert error.request_id == "mine"
        assert Inspection(ann, detail["stream_id"]).end["told"]["status"] == error.status_code


def test_an_error_without_a_stream_names_none(ann):
    response = ann.post(CHAT, json={}, headers={"X-Request-Id": "mine"})
    assert "stream_id" not in response.json()["error"] and "Tailrace-Stream-Id" not in response.headers
    assert "`stream_id`" in ann.get("/console/streams/mine").json()["error"]["message"]


def test_an_error_is_shown_although_the_engine_finished(page, keyed):
    request_id = unique()
    with keyed.add_gateway("--drain-timeout", 0) as gateway, client(gateway.wait_ready().url) as http:
        page.open(keyed.gateways[1].url)
        with frozen(keyed.pipelines[0]), ThreadPoolExecutor() as pool:
            asking = pool.submit(
                http.post, CHAT, json=chat_body("All well"), headers={"X-Request-Id": request_id}
            )
            stream_id = wait_for_engine_to_end(keyed, request_id)
            gateway.terminate()
            response = asking.result()
            assert (response.status_code, response.json()["error"]["code"]) == (503, "shutting_down")
            page.inspect(response.text)
            page.wait("#state", "failed")
            assert "has not ended the stream" in page.texts("#told")[0]
    assert keyed.metrics_record(stream_id)["error_code"] == "shutting_down"
    page.inspect(stream_id)
    page.wait("#told", "The engine finished anyway.")
    assert page.texts("#state") == ["failed"]
    assert "The gateway is shutting down. (shutting_down, 503)" in page.texts("#told")[0]
    assert page.texts(".unsent") == ["All well", "finish: stop"]
    page.picture("told")


def test_a_killed_gateway_told_its_clients_nothing(page, keyed):
    bodies = {
        "gateway_lost": chat_body(None, 100, max_tokens=10_000),
        "engine_error": chat_body(None) | {"engine_options": FAILING},
        None: chat_body("All well"),
    }
    ids = {code: unique() for code in bodies}

    def opened():
        entries = [entry for frame in keyed.values("tokens") for entry in frame["entries"]]
        found = {entry.get("x_request_id"): entry.get("id") for entry in entries}
        return found.keys() >= set(ids.values()) and {code: found[ids[code]] for code in ids}

    with (
        keyed.add_gateway() as gateway,
        client(gateway.wait_ready().url) as http,
        frozen(keyed.pipelines[0]),
        ThreadPoolExecutor() as pool,
    ):
        asked = [
            pool.submit(http.post, CHAT, json=body, headers={"X-Request-Id": ids[code]})
            for code, body in bodies.items()
        ]
        streams = wait_for(opened, "the streams to open")
        wait_for_engine_to_end(keyed, ids[None])
        gateway.kill()
        assert all(isinstance(one.exception(), httpx.TransportError) for one in asked)
    page.open(keyed.gateways[1].url)
    for code, stream_id in streams.items():
        assert keyed.metrics_record(stream_id)["error_code"] == code
        with client(keyed.gateways[1].url) as http:
            end = Inspection(http, stream_id).end
        assert "told" not in end and (end["unconfirmed"]["error"] or {}).get("code") == code
        page.inspect(stream_id)
        page.wait("#told", code or "The engine finished.")
        assert page.texts("#state") == ["failed" if code else "unconfirmed"]
        assert "has not confirmed what the client got" in page.texts("#told")[0]
        assert "client was told" not in page.texts("#view")[0]


def test_a_client_that_left_before_the_answer_came(keyed, ann):
    request_id = unique()
    with frozen(keyed.pipelines[0]):
        with pytest.raises(httpx.ReadTimeout):
            ann.post(CHAT, json=chat_body("Too late"), headers={"X-Request-Id": request_id}, timeout=0.5)
        stream_id = wait_for_engine_to_end(keyed, request_id)
    keyed.metrics_record(stream_id)
    told = Inspection(ann, stream_id).end["told"]
    assert (told["code"], told["events"]) == ("cancelled", 0)


def test_a_stream_without_a_token_shows_what_happened_to_it(ann):
    body = chat_body(None) | {"engine_options": {"fail_after": 0}}
    seen = Inspection(ann, ann.post(CHAT, json=body).headers["Tailrace-Stream-Id"])
    assert (seen.tokens, seen.marks[-1]["type"]) == ([], "failed")


def test_a_failure_long_after_the_last_token_is_shown(keyed, ann):
    with ann.stream("POST", CHAT, json=chat_body(None, 30_000, stream=True)) as response:
        stream_id = response.headers["Tailrace-Stream-Id"]
        entry = {"t": time.time() * 1000, "id": stream_id}
        # Each of these fills one of the inspector's fetches.
        fillers = [{"type": "unknown", "text": os.urandom(SMALL_FETCH_BYTES).hex()} for _ in range(2)]
        step = {"type": "step", "t": entry["t"], "engine": None, "rows": [[stream_id, 0, 0, 0, [100]]]}
        failed = entry | {"type": "failed", "attempt": 0, "error": {"code": "engine_error", "message": "No."}}
        for one in (step, *fillers, failed):
            frame = json.dumps({"v": 1, "entries": [one]}).encode()
            keyed.produce("tokens", frame, partition=stream_address(stream_id).tokens_lane)
        response.read()
    seen = Inspection(ann, stream_id)
    assert (len(seen.tokens), seen.marks[-1]["type"]) == (1, "failed")


def test_a_client_that_hangs_up_after_the_last_event_has_missed_nothing(ann):
    with ann.stream("POST", CHAT, json=chat_body("Whole", stream=True)) as response:
        next(event for event in sse(response) if event.data == "[DONE]")
    assert Inspection(ann, response.headers["X-Request-Id"]).end == {"type": "end", "limit": None}


@pytest.mark.parametrize("code", ["gateway_lost", "events_lost", "gateway_error"])
def test_an_error_is_not_shown_as_a_cancellation(keyed, ann, code):
    with ann.stream("POST", CHAT, json=chat_body(None, 30_000, stream=True)) as response:
        stream_id = response.headers["Tailrace-Stream-Id"]
        address = stream_address(stream_id)
        lost = {"type": "cancelled", "t": time.time() * 1000, "id": stream_id, "reason": "gateway_lost"}
        topic, lane, frame = {
            "gateway_lost": ("tokens", address.tokens_lane, {"entries": [lost]}),
            # An event far ahead of its turn, and one that cannot be rendered.
            "events_lost": ("clean", address.clean_lane, {"events": [[stream_id, 99, 0, "text", "a"]]}),
            "gateway_error": ("clean", address.clean_lane, {"events": [[stream_id, 1, 0, "arguments", "a"]]}),
        }[code]
        keyed.produce(topic, json.dumps({"v": 1, **frame}).encode(), partition=lane)
        *_, last, _ = sse(response)
    assert keyed.metrics_record(stream_id)["error_code"] == code
    told = Inspection(ann, stream_id).end["told"]
    assert (told["code"], told["message"]) == (code, last.json["error"]["message"])


def test_the_page_shows_the_stream_of_its_own_refused_request(page, keyed):
    page.open(keyed.gateways[1].url)
    page.browser.execute_script("arguments[0].noValidate = true", page.find("#ask"))
    page.send(step="-1")
    page.wait("#told", "step_ms")
    assert (page.texts("#state"), page.texts("#problem")) == (["failed"], [""])


def test_a_response_that_waits_in_the_queue(keyed, ann, bob):
    wait_for(lambda: ann.get("/console/usage").json()["has_dispatcher"])
    with frozen(keyed.dispatchers[0]):
        stream_id = ann.post("/v1/responses", json=body_for("/v1/responses", background=True)).json()["id"]
        assert [http.get(f"/console/streams/{stream_id}").status_code for http in (ann, bob)] == [409, 404]
    keyed.metrics_record(stream_id)
    assert Inspection(ann, stream_id).clean()


def test_malformed_calls_and_hidden_reasoning_are_marked(page, keyed, ann):
    def call(arguments):
        return f'<tool_call>\n{{"name": "tide", "arguments": {arguments}'

    text = "<think>Secret</think>Look." + call('{"constructor": 1}}\n</tool_call>') + call('{"port": "Co')
    answer = chat(ann, text, tools=[CHAT_TIDE], include_reasoning=False)
    assert "Secret" not in json.dumps(answer)
    assert keyed.metrics_record(answer["id"])["malformed_tool_calls"] == 1
    page.open(keyed.url, KEYS["ann"]).inspect(answer["id"])
    page.wait("#state", "completed")
    assert page.texts(".withheld") == ["Secret"]
    calls = [call["function"]["arguments"] for call in answer["choices"][0]["message"]["tool_calls"]]
    assert (page.texts(".arguments"), page.texts(".malformed .arguments")) == (calls, calls[1:])
    page.picture("marked")
    page.inspect(chat(ann, "<think>Open</think>Look.")["id"])
    page.wait(".reasoning", "Open")
    assert page.texts(".withheld, .remark") == []
