"""A team's queued work runs only while the dispatcher has a key, and so the limits, of that team."""

import json

import pytest

from tests.harness import get, wait_for
from tests.harness.calls import chat
from tests.integration.api.helpers import anthropic_client, openai_client, unique
from tests.integration.dispatch.batches import ended, finished, line, results, said, submit, texts, until

OTHERS = 'bob = "sk-bob"\n'
WITH_KEY = OTHERS + '[leaver]\nkey = "sk-leaver"\nmax_concurrent_requests = 1\n'


@pytest.fixture(scope="module")
def undispatched(fleet):
    """The fleet without its dispatcher. Its gateways keep every key, so tests can watch the paused work."""
    fleet.dispatchers[0].terminate()
    yield fleet
    fleet.dispatchers[0].restart().wait_ready()


@pytest.fixture
def add_dispatcher(undispatched):
    yield lambda *flags: undispatched.add_dispatcher(*undispatched.files_flags, *flags).wait_ready()
    undispatched.dispatchers.pop().terminate()


@pytest.fixture
def leaver(fleet):
    with openai_client(fleet.url, "sk-leaver") as client:
        yield client


def usage(client):
    return client.get(str(client.base_url.join("/console/usage")), cast_to=object)


def background(client, **options):
    return client.responses.create(
        model="m", input="Hi", background=True, extra_body={"engine_options": options}
    )


def streams_of_leaver(fleet):
    opened = [value["opened"] for value in fleet.values("requests") if value["type"] == "generate"]
    return {one["id"] for one in opened if one["key_name"] == "leaver"}


def test_work_pauses_without_a_key_and_goes_on_with_a_new_one(fleet, add_dispatcher, leaver, bob, tmp_path):
    (keys := tmp_path / "keys.toml").write_text(WITH_KEY)
    dispatcher = add_dispatcher("--api-keys-file", keys)
    wait_for(lambda: usage(leaver)["has_dispatcher"], "the dispatcher")
    # This response holds the team's only place, so the rest of its work waits.
    blocker = background(leaver, text="word " * 2000, step_ms=200)
    started = wait_for(lambda: blocker.id in (found := streams_of_leaver(fleet)) and found)
    batch, response = submit(leaver, [line("a"), line("b")]), background(leaver, text="Back.")
    messages = anthropic_client(fleet.url, "sk-leaver").messages.batches
    message_batch = messages.create(requests=[{"custom_id": "c", "params": chat(max_tokens=9)}])
    fleet.produce("submissions.leaver", json.dumps(line("d")).encode())
    wait_for(lambda: usage(leaver)["waiting"] == {"m": 6}, "all the work to wait")

    def assert_paused():
        assert texts(bob, ended(bob, submit(bob, [line("other")]))) == {"other": "other"}
        assert streams_of_leaver(fleet) == started
        wait_for(lambda: "tailrace_queue_paused 4.0" in get(f"{dispatcher.url}/metrics")[1], "the count")
        assert dispatcher.is_ready() and "leaver" not in get(f"{dispatcher.url}/metrics")[1]
        # An autoscaler starts no engine for paused work.
        wait_for(lambda: usage(leaver)["waiting"] == {"": 4}, "the work to count under no model")

    keys.write_text(OTHERS)
    dispatcher.wait_until(lambda: "Read 1 API keys" in dispatcher.log, "the key to go")
    leaver.responses.cancel(blocker.id)
    assert_paused()
    dispatcher.terminate()
    dispatcher.restart().wait_ready()
    assert_paused()

    keys.write_text(WITH_KEY.replace("sk-leaver", "sk-another"))
    assert texts(leaver, ended(leaver, batch)) == {"a": "a", "b": "b"}
    assert finished(leaver, response).output_text == "Back."
    wait_for(lambda: messages.retrieve(message_batch.id).request_counts.succeeded == 1, "the message batch")
    assert said(wait_for(lambda: fleet.values("answers.leaver"), "the answer")[0]) == "d"

    # The dispatcher's present list of models holds, whatever the gateway allowed when it took the work.
    keys.write_text(WITH_KEY + 'models = ["other"]')
    dispatcher.wait_until(lambda: dispatcher.log.count("Read 2 API keys") == 2, "the new limits")
    refused = results(leaver, ended(leaver, submit(leaver, [line("e")])).error_file_id)["e"]
    assert refused["response"]["body"]["error"]["code"] == "model_not_found"
    assert finished(leaver, background(leaver, text="No.")).status == "failed"


def test_a_dispatcher_with_no_keys_runs_no_teams_work_and_says_so(fleet, add_dispatcher, leaver):
    dispatcher, before, name = add_dispatcher(), streams_of_leaver(fleet), unique()
    batch = until(leaver, submit(leaver, [line("a")]), lambda now: now.status != "validating")
    fleet.produce("submissions", json.dumps(line(name)).encode())
    assert fleet.metrics_record(custom_id=name)["status"] == "completed"
    assert streams_of_leaver(fleet) == before

    wait_for(lambda: not dispatcher.is_ready(), "the dispatcher to object")
    _, reason = get(f"{dispatcher.url}/ready")
    assert "--api-keys-file" in reason and "leaver" not in reason
    assert "work of 'leaver' is paused" in dispatcher.log
    assert f"Not reading {fleet.topic('submissions.leaver')}" in dispatcher.log

    leaver.batches.cancel(batch.id)
    assert ended(leaver, batch).status == "cancelled"
