"""The Responses API over a WebSocket."""

import json

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.harness import wait_for
from tests.harness.mcp_server import tool_call
from tests.integration.agent_apis.support import database_text, mill, unique

LAST = ("response.completed", "response.incomplete", "response.failed", "error")


def open_socket(url, team="mill", **options):
    headers = {"Authorization": f"Bearer {team}"} if team else {}
    return connect(f"ws{url[4:]}/v1/responses", additional_headers=headers, proxy=None, **options)


def create(socket, *turns, step_ms=0, **fields):
    script = {"turns": turns or ["Yes."], "step_ms": step_ms}
    socket.send(
        json.dumps(
            {"type": "response.create", "model": "m", "input": "Go.", "engine_options": script} | fields
        )
    )


def answer(socket):
    events = [json.loads(socket.recv(60))]
    while events[-1]["type"] not in LAST:
        events.append(json.loads(socket.recv(60)))
    return events


def ask(socket, *turns, **fields):
    create(socket, *turns, **fields)
    last = answer(socket)[-1]
    return last.get("response") or last


def test_the_sdk_gets_the_events_that_http_has(client, elsewhere):
    with client.responses.connect() as connection:
        turns = {"turns": [tool_call("read", key=unique()), "Done \u2028 now."]}
        connection.send(
            {
                "type": "response.create",
                "model": "m",
                "input": "Go.",
                "tools": [mill()],
                "engine_options": turns,
            }
        )
        events = [connection.recv()]
        while events[-1].type not in LAST:
            events.append(connection.recv())
    stored = elsewhere.responses.retrieve(events[-1].response.id, stream=True)
    assert [event.to_dict() for event in events] == [event.to_dict() for event in stored]
    assert events[-1].response.output_text == "Done \u2028 now."


def test_an_unstored_chain_lives_only_in_its_socket(site, client, prompts_of):
    words = [unique() for _ in range(3)]
    with open_socket(site.url) as socket, open_socket(site.url) as other:
        first = ask(socket, words[1], input=words[0], store=False)
        second = ask(socket, input=words[2], previous_response_id=first["id"], store=False)
        assert all(word in prompts_of(second["id"])[0] and word not in database_text(site) for word in words)
        refusal = ask(other, previous_response_id=second["id"], store=False)
        assert (refusal["status"], refusal["error"]["code"]) == (404, "previous_response_not_found")
        stored = ask(socket, previous_response_id=second["id"])
    later = client.responses.create(model="m", input="And?", previous_response_id=stored["id"])
    assert all(word in prompts_of(later.id)[0] for word in words)


def test_messages_wait_their_turn_and_a_bad_one_harms_no_other(site):
    with open_socket(site.url, "guarded") as socket:
        create(socket, "A secret.", stream_id="a", step_ms=20)
        for text in ("{", "[]", '{"type": "response.steer"}'):
            socket.send(text)
        (
            create(socket, background=True),
            create(socket, input="A heron.", stream_id="b"),
            create(socket, "Last."),
        )
        first, *refusals, last = (answer(socket) for _ in range(7))
    assert {event["stream_id"] for event in first} == {"a"} and first[-1]["type"] == "response.completed"
    codes = ["invalid_json", "invalid_json", "invalid_value", "unsupported_parameter", "content_filter"]
    assert [(one["status"], one["error"]["code"]) for (one,) in refusals] == [(400, code) for code in codes]
    assert (
        refusals[-1][0]["stream_id"] == "b"
        and last[-1]["response"]["output"][0]["content"][0]["text"] == "Last."
    )


def test_closing_the_socket_cancels_its_response(site):
    with open_socket(site.url) as socket:
        create(socket, "Word. " * 500, step_ms=200)
        response_id = json.loads(socket.recv(60))["response"]["id"]
    assert site.metrics_record(response_id)["status"] == "cancelled"


def test_keys_and_limits_apply_to_each_message_and_a_stopping_gateway_finishes_its_response(site):
    keys = site.folder / "socket-keys.toml"
    keys.write_text('stays = "stays"\ngoes = "goes"\n[slow]\nkey = "slow"\nrequests_per_minute = 1\n')
    gateway = site.add_gateway(
        "--api-keys-file", keys, "--max-body-bytes", 4 << 20, "--max-held-bytes", 2 << 20
    )
    site.wait_ready()
    with pytest.raises(InvalidStatus, match="401"):
        open_socket(gateway.url, "wrong")
    with open_socket(gateway.url, "slow") as socket:
        assert [ask(socket)["status"] for _ in range(2)] == ["completed", 429]
    with open_socket(gateway.url, "stays") as socket:
        # Its last frame never comes.
        socket.socket.sendall(b"\x81\xff" + (3 << 20).to_bytes(8) + bytes(4) + b" " * (5 << 19))
        assert answer(socket)[0]["error"]["code"] == "overloaded"
    with open_socket(gateway.url, "goes") as socket:
        keys.write_text('stays = "stays"\n')
        wait_for(lambda: ask(socket)["status"] == 401)
        with pytest.raises(ConnectionClosed, match="1008"):
            socket.recv(60)
    with open_socket(gateway.url, "stays") as busy, open_socket(gateway.url, "stays") as idle:
        create(busy, "One two three four.", step_ms=200)
        busy.recv(60)
        gateway.terminate(wait=False)
        assert answer(busy)[-1]["type"] == "response.completed"
        for socket in (busy, idle):
            with pytest.raises(ConnectionClosed, match="1012"):
                socket.recv(60)
    assert gateway.wait() == 0


def test_without_keys_only_allowed_pages_may_connect(site):
    gateway = site.add_gateway("--allowed-origins", "https://app.example")
    site.wait_ready()
    with pytest.raises(InvalidStatus, match="403"):
        open_socket(gateway.url, None, origin="https://other.example")
    for origin in (None, gateway.url, "https://app.example"):
        with open_socket(gateway.url, None, origin=origin) as socket:
            assert ask(socket)["status"] == "completed"
    gateway.kill()
