"""A tool loop through the death of its process, an erasure and a restore. PostgreSQL is the database."""

import contextlib
import signal
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from tailrace.local.children import TAILRACE
from tailrace_gateway.api.runs.holder import POLL_INTERVAL_S
from tests.harness import Process, Stack, run, wait_for
from tests.harness.mcp_server import tool_call
from tests.integration.agent_apis.support import (
    database_text,
    ended,
    events_of,
    mill,
    says,
    sdk,
    start_site,
    turn_records,
    unique,
)
from tests.system.faults.stacks import frozen


@pytest.fixture(scope="module")
def site(broker, postgres, script_model, mcp, tmp_path_factory):
    folder, flags = tmp_path_factory.mktemp("surviving"), ("--heartbeat-timeout", 3)
    with Stack(broker, folder, *flags, database_url=postgres.new_database()) as stack:
        yield start_site(stack, script_model, mcp)


def held_call(mcp, tool):
    """A key, and turns whose second call waits while the server holds that key."""
    key = unique()
    mcp.held.add(key)
    return key, says(tool_call("write", key=f"before {key}"), tool_call(tool, key=key), "Done.")


def test_after_a_kill_only_a_harmless_call_is_made_again(site, client, elsewhere, mcp):
    cases = {tool: held_call(mcp, tool) for tool in ("read", "write")}
    ids = {
        tool: client.responses.create(input="Go.", tools=[mill()], background=True, **turns).id
        for tool, (_, turns) in cases.items()
    }
    readers = {tool: elsewhere.responses.retrieve(ids[tool], stream=True) for tool in cases}
    wait_for(lambda: all(mcp.calls[tool, key] for tool, (key, _) in cases.items()))
    site.dispatchers[0].restart()
    mcp.held.clear()
    for tool, (key, _) in cases.items():
        events = list(readers[tool])
        response, is_harmless = events[-1].response, tool == "read"
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert response == client.responses.retrieve(ids[tool]) and response.output_text == "Done."
        assert (mcp.calls["write", f"before {key}"], mcp.calls[tool, key]) == (1, 1 + is_harmless)
        call = response.output[2]
        assert (
            call.output == f"read {key} number 2" if is_harmless else "may or may not" in call.error.message
        )
        assert [one["status"] for one in turn_records(site, response.id, 3)] == ["completed"] * 3


def test_a_resumable_run_goes_on_when_its_gateway_dies_and_an_ordinary_one_ends(site, elsewhere, mcp):
    key, said = unique(), "Word. " * 300
    body = {"model": "m", "input": "Go.", "tools": [mill()], "stream": True}
    body["engine_options"] = {
        "turns": [tool_call("write", key=key), said + tool_call("write", key=key), "Done."],
        "step_ms": 3,
    }
    with contextlib.ExitStack() as connections:
        seen = {}
        for resumable in ("true", "false"):
            headers = {"Authorization": "Bearer mill", "Tailrace-Resumable": resumable}
            sent = (
                body if resumable == "true" else body | {"engine_options": {"turns": [said], "step_ms": 200}}
            )
            stream = httpx.stream(
                "POST", f"{site.gateways[0].url}/v1/responses", json=sent, headers=headers, timeout=60
            )
            events = events_of(connections.enter_context(stream))
            connections.callback(events.close)
            seen[resumable] = [next(events)]
            while seen[resumable][-1]["type"] != "response.output_text.delta":
                seen[resumable].append(next(events))
        site.gateways[0].restart()
    response_id, last = seen["true"][0]["response"]["id"], seen["true"][-1]
    rest = list(
        elsewhere.responses.retrieve(response_id, stream=True, starting_after=last["sequence_number"])
    )
    assert [event.sequence_number for event in rest] == [
        *range(len(seen["true"]), len(seen["true"]) + len(rest))
    ]
    deltas = (event.delta for event in rest if event.type == "response.output_text.delta")
    assert last["delta"] + "".join(deltas) == rest[-1].response.output_text == f"{said}Done."
    assert mcp.calls["write", key] == 2 and len(turn_records(site, response_id, 3)) == 3
    assert ended(elsewhere, seen["false"][0]["response"]["id"]).status == "failed"
    site.wait_ready()


def test_a_gateway_that_wakes_to_find_its_run_taken_leaves_the_turn_alone(site, client):
    def holders():
        return {row[0] for row in site.sql("SELECT holder FROM runs")}

    def ask():
        headers = {"Idempotency-Key": unique(), "X-Request-Id": name}
        return client.responses.create(input="Go.", tools=[mill()], extra_headers=headers, **says("Done."))

    name = unique()
    with ThreadPoolExecutor(1) as pool:
        # With its engine frozen, the turn stays at its start.
        with frozen(site.engines[0]):
            answer = pool.submit(ask)
            wait_for(lambda: name in str(site.values("tokens")), "the turn to be opened")
            first = holders()
            with frozen(site.gateways[0]):
                wait_for(lambda: holders() - first, "another process to take the run")
            time.sleep(3 * POLL_INTERVAL_S)  # The first gateway learns that it was replaced.
        assert answer.result().output_text == "Done."
    site.wait_ready()


def test_a_dispatcher_that_is_stopped_lets_its_call_end(site, client, mcp):
    key, turns = held_call(mcp, "write")
    started = client.responses.create(input="Go.", tools=[mill()], background=True, **turns)
    wait_for(lambda: mcp.calls["write", key])
    site.dispatchers[0].signal(signal.SIGTERM)
    wait_for(lambda: "Waiting for calls" in site.dispatchers[0].log)
    mcp.held.remove(key)
    wait_for(lambda: site.dispatchers[0].returncode is not None)
    site.dispatchers[0].restart()
    response = ended(client, started.id)
    assert (response.output[2].output, response.output_text) == (f"write {key} number 1", "Done.")


def test_erasing_reaches_conversations_turns_and_keys(site, client, mcp):
    texts = {name: unique() for name in ("user", "conversation", "unstored", "kept")}
    headers = {"Idempotency-Key": unique()}

    def loop(name, **fields):
        turns = says(tool_call("repeat", text=texts[name]), "Done.")
        return client.responses.create(input="Go.", tools=[mill()], **turns, **fields)

    made = {
        name: client.conversations.create(items=[{"role": "user", "content": texts[name]}]).id
        for name in ("user", "conversation", "kept")
    }
    by_user = loop("user", conversation=made["user"], user="alice", extra_headers=headers)
    in_conversation, unstored = (
        loop("conversation", conversation=made["conversation"]),
        loop("unstored", store=False),
    )
    loop("kept", conversation=made["kept"])
    turn_ids = {
        one.id: {turn["request_id"] for turn in turn_records(site, one.id, 2)}
        for one in (by_user, in_conversation, unstored)
    }
    flags = [*site.kafka_flags, *site.database_flags]
    listed = set()
    for choice in (["--user", "alice"], ["--id", made["conversation"], unstored.id]):
        with Process([*TAILRACE, "erase", *flags, *choice], site.folder / f"erase{choice[0]}.log") as erasing:
            wait_for(lambda: "Erased " in erasing.log)
        listed |= set(erasing.log.split())
    assert listed >= {
        made["user"],
        made["conversation"],
        *(turn for ids in turn_ids.values() for turn in ids),
    }
    assert [name for name, text in texts.items() if text in database_text(site)] == ["kept"]
    with pytest.raises(openai.APIStatusError, match="410"):
        loop("user", conversation=made["user"], user="alice", extra_headers=headers)


def test_a_backup_has_conversations_and_summaries_but_no_credentials_and_repeats_no_call(site, client, mcp):
    token, (key, turns) = unique(), held_call(mcp, "read")
    made = client.conversations.create(items=[{"role": "user", "content": "Kept."}])
    (summary,) = client.responses.compact(input="Long.", **says("Short.")).output
    started = client.responses.create(
        input="Go.", tools=[mill(authorization=token)], background=True, **turns
    )
    wait_for(lambda: mcp.calls["read", key])
    flags, file = [*site.kafka_flags, *site.database_flags], site.folder / "backup.zip"
    assert run("backup", *flags, "-o", file).returncode == 0
    assert token.encode() not in zipfile.ZipFile(file).read("database.sqlite")
    mcp.held.remove(key)
    assert ended(client, started.id).status == "completed"
    client.conversations.delete(made.id)
    site.sql("DELETE FROM compaction_key")
    restored = run("restore", file, *flags, "--replace")
    assert restored.returncode == 0, restored.stderr
    response = ended(client, started.id)
    assert "restored" in response.error.message and mcp.calls["read", key] == 1
    assert [item.status for item in response.output[1:]] == ["completed", "incomplete"]
    assert len(client.conversations.items.list(made.id).data) == 1
    site.gateways[1].restart()
    site.wait_ready()
    assert (
        sdk(site.gateways[1].url).responses.create(model="m", input=[summary.model_dump()]).status
        == "completed"
    )
