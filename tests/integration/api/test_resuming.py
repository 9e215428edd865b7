"""Streams and responses that outlive their connection and their gateway."""

import json
import random
import runpy
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import islice
from pathlib import Path

import pytest

from tests.harness import Stack, wait_for
from tests.harness.topics import find_value
from tests.harness.waiting import block_on
from tests.integration.api.helpers import (
    APIS,
    ASK,
    CHAT_TIDE,
    CLAUDE_TIDE,
    ENDLESS,
    FLAT_TIDE,
    HARD_TEXT,
    THINK_SAY_CALL,
    anthropic_client,
    body_for,
    http_client,
    openai_client,
    says,
    sse,
    unique,
)

CHAT, COMPLETIONS, RESPONSES, MESSAGES = APIS
RESUMABLE = {"Tailrace-Resumable": "true"}
OPTIONS = {
    CHAT: {"tools": [CHAT_TIDE], "n": 2, "logprobs": True, "stream_options": {"include_usage": True}},
    COMPLETIONS: {"echo": True, "n": 2},
    RESPONSES: {"tools": [FLAT_TIDE], "background": True},
    MESSAGES: {"tools": [CLAUDE_TIDE]},
}


@pytest.fixture(scope="module")
def own_stack(broker, script_model, tmp_path_factory):
    with Stack(broker, tmp_path_factory.mktemp("pair")) as stack:
        stack.add_script_engine(script_model)
        stack.add_engine(
            "--model",
            script_model,
            "--engine",
            "script",
            "--served-model-name",
            "org/short",
            "--max-model-len",
            "64",
        )
        stack.add_pipeline()
        stack.add_gateway()
        stack.add_gateway("--keep-alive", "0.1")
        yield stack.wait_ready()


@pytest.fixture
def pair(own_stack):
    """Two gateways, which the test may kill. The second sends keep-alives after 0.1 s."""
    for gateway in own_stack.gateways:
        if gateway.returncode is not None:
            gateway.restart()
    return own_stack.wait_ready()


def id_of(event):
    return (event.json.get("response") or event.json.get("message") or event.json)["id"]


def numbered(response, path):
    """Without keep-alives, which have no number."""
    return (event for event in sse(response) if event.id is not None or path == RESPONSES)


def follow(http, path, stream_id, seen=()):
    if path == RESPONSES:
        after = {"starting_after": seen[-1].json["sequence_number"]} if seen else {}
        return http.stream("GET", f"{RESPONSES}/{stream_id}", params={"stream": "true", **after})
    return http.stream(
        "GET", f"/v1/streams/{stream_id}", headers={"Last-Event-ID": seen[-1].id} if seen else {}
    )


def read_on(http, path, stream_id, seen=(), count=None):
    with follow(http, path, stream_id, seen) as response:
        return list(islice(numbered(response, path), count))


def test_cut_streams_go_on_at_another_gateway_as_if_never_left(pair):
    chance = random.Random(5)
    script = {"text": f"{THINK_SAY_CALL}{HARD_TEXT}", "step_ms": 30}
    paths = [*APIS] * 3
    with ExitStack() as opened, ThreadPoolExecutor(2 * len(paths)) as pool:
        first, second = (opened.enter_context(http_client(gateway.url)) for gateway in pair.gateways)
        readers = []
        for path in paths:
            body = body_for(path, 999, stream=True, engine_options=script, **OPTIONS[path])
            headers = {} if path == RESPONSES else RESUMABLE
            events = numbered(
                opened.enter_context(first.stream("POST", path, json=body, headers=headers)), path
            )
            seen = [next(events)]
            readers.append((path, events, seen, pool.submit(read_on, second, path, id_of(seen[0]))))
        for _, events, seen, _ in readers:
            seen += islice(events, chance.randrange(25))
        pair.gateways[0].kill()

        def finish(path, seen, steps):
            for count in (*steps, None):
                seen += read_on(second, path, id_of(seen[0]), seen, count)
            return seen

        resumed = [
            pool.submit(finish, path, seen, chance.sample(range(1, 12), 2)) for path, _, seen, _ in readers
        ]
        for (path, _, seen, never_left), result in zip(readers, resumed, strict=True):
            assert result.result() == never_left.result()
            assert seen[-1].data == "[DONE]" or seen[-1].name in ("response.completed", "message_stop")
            if path != RESPONSES:
                assert [event.id for event in seen] == [str(number) for number in range(len(seen))]
            cut = chance.randrange(1, len(seen))
            assert read_on(second, path, id_of(seen[0]), seen[:cut]) == seen[cut:]
            assert read_on(second, path, id_of(seen[0]), seen) == []


def test_responses_are_kept_and_finished_with_no_gateway_running(pair):
    first, second = (openai_client(gateway.url) for gateway in pair.gateways)
    kept = first.responses.create(model="m", input="One?", **says("One."))
    assert second.responses.retrieve(kept.id) == kept
    deleted = second.responses.create(model="m", input="Two?", previous_response_id=kept.id, **says("Two."))
    first.responses.delete(deleted.id)
    with http_client(pair.gateways[1].url) as http:
        assert http.get(f"{RESPONSES}/{deleted.id}").status_code == 404

        script = {"engine_options": {"text": HARD_TEXT, "step_ms": 50}}
        queued = first.responses.create(model="m", input="Three?", background=True, extra_body=script)
        for gateway in pair.gateways:
            gateway.kill()
        assert pair.metrics_record(queued.id)["status"] == "completed"

        pair.gateways[1].restart().wait_ready()
        assert second.responses.retrieve(queued.id).output_text == HARD_TEXT
        assert second.responses.retrieve(kept.id) == kept
        assert http.get(f"{RESPONSES}/{deleted.id}").status_code == 404
    after = second.responses.create(model="m", input="Four?", previous_response_id=kept.id, **says("Four."))
    assert [item.content[0].text for item in second.responses.input_items.list(after.id)] == [
        "Four?",
        "One.",
        "One?",
    ]


def test_keep_alives_break_no_client(pair):
    url, slow = pair.gateways[1].url, {"engine_options": {"text": "one two", "step_ms": 400}}
    client, options = openai_client(url), {"extra_body": slow, "extra_headers": RESUMABLE}

    def chat():
        with client.chat.completions.stream(model="m", messages=ASK, **options) as stream:
            return stream.get_final_completion().choices[0].message.content

    def responses():
        with client.responses.stream(model="m", input="a", **options) as stream:
            return stream.get_final_response().output_text

    def messages():
        with anthropic_client(url).messages.stream(
            model="m", messages=ASK, max_tokens=9, **options
        ) as stream:
            return stream.get_final_text()

    with ThreadPoolExecutor(7) as pool, http_client(url) as http:
        texts = [pool.submit(read) for read in (chat, responses, messages)]
        raw = dict(
            zip(
                APIS,
                pool.map(lambda path: http.post(path, json=body_for(path, stream=True, **slow)).text, APIS),
                strict=True,
            )
        )
    assert [text.result() for text in texts] == ["one two"] * 3
    assert '"delta":{},"logprobs":null,"finish_reason":null' in raw[CHAT]
    assert '"text":"","logprobs":null,"finish_reason":null' in raw[COMPLETIONS]
    assert "\n:" not in raw[CHAT] + raw[COMPLETIONS]
    assert ": keep-alive\n" in raw[RESPONSES]
    assert "event: ping\n" in raw[MESSAGES]


def test_several_models_at_once(pair):
    client = openai_client(pair.url)
    wait_for(lambda: [model.id for model in client.models.list()] == ["m", "org/short"])
    assert client.models.retrieve("org/short").max_model_len == 64
    with ThreadPoolExecutor(2) as pool:
        long, short = pool.map(
            lambda name: client.chat.completions.create(model=name, messages=ASK, max_tokens=99),
            ["m", "org/short"],
        )
    assert (long.model, long.usage.completion_tokens) == ("m", 99)
    assert (short.model, short.usage.total_tokens) == ("org/short", 64)
    message = anthropic_client(pair.url).messages.create(model="org/short", messages=ASK, max_tokens=99)
    assert message.stop_reason == "model_context_window_exceeded"


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, MESSAGES])
def test_a_resumable_stream_goes_on_until_it_is_cancelled(stack, http, path):
    body = body_for(path, 99999, stream=True, engine_options=ENDLESS)
    with http.stream("POST", path, json=body, headers=RESUMABLE) as response:
        seen = list(islice(sse(response), 3))
    stream_id = id_of(seen[0])
    with follow(http, path, stream_id, seen) as response:
        events = sse(response)
        assert [event.id for event in islice(events, 10)] == [str(number) for number in range(3, 13)]
        for _ in range(2):
            assert http.delete(f"/v1/streams/{stream_id}").json()["status"] == "cancelled"
        assert any('"error"' in event.data for event in list(events)[-2:])
    assert stack.metrics_record(stream_id)["status"] == "cancelled"


def test_only_resumable_streams_are_found(http):
    ordinary = [http.post(path, json=body_for(path)).json()["id"] for path in (CHAT, RESPONSES)]
    known = http.post(CHAT, json=body_for(CHAT), headers=RESUMABLE).json()["id"]
    guessed = known[:-1] + ("a" if known[-1] != "a" else "b")
    for stream_id in (*ordinary, guessed, "nonsense"):
        for method in ("GET", "DELETE"):
            assert http.request(method, f"/v1/streams/{stream_id}").status_code == 404
    assert http.get(f"{RESPONSES}/{known}").status_code == 404
    assert http.get(f"/v1/streams/{known}", headers={"Last-Event-ID": "last"}).status_code == 400
    assert http.delete(f"/v1/streams/{known}").json()["status"] == "completed"


def assert_aborted(stack, record):
    assert record["status"] == "cancelled"

    def is_abort(value):
        return value.get("type") == "abort" and value["id"] == record["request_id"]

    assert block_on(find_value(stack.kafka, stack.topic("requests"), is_abort))


@pytest.mark.parametrize("path", APIS)
def test_a_disconnect_aborts_an_ordinary_stream(stack, http, path):
    with http.stream(
        "POST", path, json=body_for(path, 99999, stream=True, engine_options=ENDLESS)
    ) as response:
        seen = list(islice(sse(response), 6))
    assert_aborted(stack, stack.metrics_record(id_of(seen[0])))


# Streams of one pace share a clock, so each case has its own.
@pytest.mark.parametrize(("stream", "step_ms"), [(True, 30000), (False, 29999)])
def test_a_disconnect_aborts_before_the_first_token(stack, stream, step_ms):
    label = unique()
    body = json.dumps(body_for(CHAT, stream=stream, user=label, engine_options={"step_ms": step_ms}))
    head = f"POST {CHAT} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(body)}\r\n"

    def is_mine(value):
        return value.get("opened", {}).get("user") == label

    with socket.create_connection(("127.0.0.1", stack.gateways[0].port)) as connection:
        connection.sendall(f"{head}Content-Type: application/json\r\n\r\n{body}".encode())
        block_on(find_value(stack.kafka, stack.topic("requests"), is_mine))
    record = stack.metrics_record(user=label)
    assert_aborted(stack, record)
    assert record["completion_tokens"] == 0


def test_the_example_client_survives_its_gateway(pair):
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples/reconnect.py"))
    text = "The tide comes in, and the tide goes out. " * 6
    body = body_for(CHAT, 999, engine_options={"text": text, "step_ms": 20})
    pieces = example["chat"]([gateway.url for gateway in pair.gateways], body)
    first = next(pieces)
    pair.gateways[0].kill()
    assert first + "".join(pieces) == text


def test_a_reader_who_is_ahead_of_a_failed_stream_gets_its_error(http):
    """A client can be ahead after Kafka has lost records."""
    body = body_for("/v1/completions", stream=True, engine_options={"fail_after": 1})
    failed = http.post("/v1/completions", json=body, headers={"Tailrace-Resumable": "true"})
    rest = http.get(f"/v1/streams/{failed.headers['Tailrace-Stream-Id']}", headers={"Last-Event-ID": "41"})
    assert rest.text.startswith('id: 42\ndata: {"error"') and "engine_error" in rest.text
