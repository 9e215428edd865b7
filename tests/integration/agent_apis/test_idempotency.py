"""`Idempotency-Key`."""

import contextlib
import json
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.harness import wait_for
from tests.harness.mcp_server import tool_call
from tests.integration.agent_apis.support import database_text, mill, send, unique

SCRIPT = {"model": "m", "engine_options": {"text": "One two three four.", "step_ms": 30}}
CHAT = {"messages": [{"role": "user", "content": "Go."}], "max_tokens": 50, **SCRIPT}
REQUESTS = {
    "chat": ("/v1/chat/completions", CHAT | {"n": 2}),
    "streamed chat": ("/v1/chat/completions", CHAT | {"stream": True}),
    "completion": ("/v1/completions", {"prompt": "Go", **SCRIPT}),
    "streamed message": ("/v1/messages", CHAT | {"stream": True}),
    "response": ("/v1/responses", {"input": "Go.", "store": False, **SCRIPT}),
    "queued response": ("/v1/responses", {"input": "Go.", "background": True, "stream": True, **SCRIPT}),
    "compaction": ("/v1/responses/compact", {"input": "Go.", **SCRIPT}),
}


def post(site, key, path, body, number=0, team="mill"):
    headers = {"Idempotency-Key": key, "X-Request-Id": key}
    return send(site.gateways[number % 2].url, path, team, headers=headers, **body)


def streams_run(site, key):
    site.metrics_record(x_request_id=key)
    return len([one for one in site.values("requests") if one.get("opened", {}).get("x_request_id") == key])


@pytest.mark.parametrize("kind", REQUESTS)
def test_copies_at_once_and_later_get_one_answer(site, kind):
    key, (path, body) = unique(), REQUESTS[kind]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda number: post(site, key, path, body, number), range(4)))
    answers.append(post(site, key, path, dict(reversed(body.items()))))
    assert {(answer.status_code, answer.text) for answer in answers} == {(200, answers[0].text)}
    assert sum("Idempotent-Replayed" not in answer.headers for answer in answers) == 1
    assert streams_run(site, key) == 1


def test_a_retry_after_a_lost_connection_joins_the_first_and_repeats_no_call(site, mcp):
    key = unique()
    mcp.held.add(key)
    body = {"model": "m", "input": "Go.", "tools": [mill()], "store": False}
    body["engine_options"] = {"turns": [tool_call("write", key=key), "Done."]}
    headers = {"Authorization": "Bearer mill", "Idempotency-Key": key}
    with httpx.stream("POST", f"{site.url}/v1/responses", json=body | {"stream": True}, headers=headers):
        wait_for(lambda: mcp.calls["write", key])
    mcp.held.remove(key)
    again = post(site, key, "/v1/responses", body | {"stream": True}, 1)
    assert "response.completed" in again.text and "Done." in again.text and mcp.calls["write", key] == 1


def test_a_tool_loop_runs_although_its_client_left_before_it_was_stored(site, mcp):
    key = unique()
    body = {"model": "m", "input": "Go.", "tools": [mill()]}
    body["engine_options"] = {"turns": [tool_call("write", key=key), "Done."]}
    headers = {"Authorization": "Bearer mill", "Idempotency-Key": key}

    def leave_early():
        """A busy gateway may not reach the database in time, and then nothing has been started."""
        with contextlib.closing(sqlite3.connect(site.database_url.removeprefix("sqlite:///"), 60)) as lock:
            lock.execute("BEGIN IMMEDIATE")
            with contextlib.suppress(httpx.ReadTimeout):
                httpx.post(f"{site.url}/v1/responses", json=body, headers=headers, timeout=0.5)
            time.sleep(0.2)  # The gateway notices meanwhile that its client has left.
        time.sleep(0.5)
        return site.sql("SELECT count(*) FROM idempotency_keys") != before

    before = site.sql("SELECT count(*) FROM idempotency_keys")
    wait_for(leave_early, "the key to be claimed")
    again = post(site, key, "/v1/responses", body, 1)
    assert again.headers["Idempotent-Replayed"] == "true"
    assert (again.json()["status"], mcp.calls["write", key]) == ("completed", 1)


def test_a_key_belongs_to_one_request_of_one_team(site):
    key, (path, body) = unique(), REQUESTS["chat"]
    first = post(site, key, path, body)
    for other in (post(site, key, path, body | {"n": 1}), post(site, key, "/v1/messages", body)):
        assert (other.status_code, other.headers["x-should-retry"]) == (409, "false")
    assert post(site, key, path, body, team="other").json()["id"] != first.json()["id"]
    assert post(site, "k" * 256, path, body).json()["error"]["param"] == "Idempotency-Key"


def test_an_answer_that_failed_before_it_began_runs_again_but_no_other(site):
    for fail_after, runs in ((0, 2), (1, 1)):
        key, body = unique(), CHAT | {"engine_options": {"text": "One two.", "fail_after": fail_after}}
        assert [post(site, key, "/v1/chat/completions", body, n).status_code for n in range(2)] == [500, 500]
        assert streams_run(site, key) == runs


def test_a_deleted_answer_is_gone_and_an_unstored_one_goes_with_its_key(site):
    key, body = unique(), {"input": "Go.", **SCRIPT}
    stored = post(site, key, "/v1/responses", body).json()
    assert send(site.url, f"/v1/responses/{stored['id']}", method="DELETE").is_success
    assert post(site, key, "/v1/responses", body).status_code == 410
    key, text = unique(), unique()
    body |= {"store": False, "engine_options": {"text": text}}
    first = post(site, key, "/v1/responses", body).json()["id"]
    assert send(site.url, f"/v1/responses/{first}", method="GET").status_code == 404
    assert text in database_text(site)
    site.sql("UPDATE idempotency_keys SET created_ms = 1 WHERE answer_id = :id", id=first)
    site.sql("UPDATE streams SET ended_ms = 1 WHERE id = :id", id=first)
    wait_for(lambda: text not in database_text(site), interval=0.5)
    assert post(site, key, "/v1/responses", body).json()["id"] != first


def test_a_batch_is_created_once(site, client):
    line = json.dumps({"custom_id": "a", "url": "/v1/chat/completions", "body": CHAT})
    file = client.files.create(file=("lines.jsonl", line.encode()), purpose="batch")
    for path, body, other in (
        (
            "/v1/batches",
            {"input_file_id": file.id, "endpoint": "/v1/chat/completions"},
            {"metadata": {"a": "b"}},
        ),
        ("/v1/messages/batches", {"requests": [{"custom_id": "a", "params": CHAT}]}, {"extra": 1}),
    ):
        key = unique()
        with ThreadPoolExecutor(3) as pool:
            made = list(pool.map(post, [site] * 3, [key] * 3, [path] * 3, [body] * 3, range(3)))
        assert len({answer.json()["id"] for answer in made}) == 1
        assert post(site, key, path, body | other).status_code == 409
