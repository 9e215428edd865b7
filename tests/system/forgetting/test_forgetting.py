"""Text leaves the disks: the database's, the file store's and the broker's."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import openai
import pytest

from tailrace.local.children import TAILRACE
from tests.harness import Process, Stack, get, wait_for
from tests.harness.calls import endless
from tests.integration.api.helpers import openai_client, unique
from tests.integration.dispatch.batches import ended, finished, line, submit, texts
from tests.integration.storage.support import converse, holders, respond, store_of

# Such requests name earlier ones, which must keep nothing in the log that should go.
LONG_PREFIX = {"instructions": "Mind the weir. " * 400, "prompt_cache_key": "weir"}


@contextmanager
def site_with(broker, script_model, folder, *flags):
    with Stack(broker, folder, "--lanes", 1, *flags) as stack:
        stack.add_script_engine(script_model), stack.add_pipeline()
        stack.add_gateway(*stack.files_flags), stack.add_dispatcher(*stack.files_flags)
        with openai_client(stack.wait_ready().url) as stack.client:
            yield stack


def on_disk(site, broker, secret, ids):
    """The files that have the text, or any record of the streams. Those records have the token ids."""
    log = broker.folder / "kafka-log"
    folders = [
        Path(site.database_url.removeprefix("sqlite:///")).parent,
        store_of(site),
        *log.glob(f"{site.prefix}.*"),
    ]
    found = [path for folder in folders for path in holders(folder, secret)]
    for topic in ("requests", "tokens", "clean", "snapshots"):
        # A snapshot lists the ids of streams that have ended, and nothing else of them.
        marks = [f'"id":"{one}"' for one in ids] if topic == "snapshots" else ids
        found += [path for folder in log.glob(f"{site.prefix}.{topic}-*") for path in holders(folder, *marks)]
    return found


@contextmanager
def short_streams(client):
    """Another user's traffic. Every stored answer must still be there afterwards."""
    stop, made = threading.Event(), {}

    def keep_asking():
        while not stop.wait(0.2):
            text = unique()
            options = {"engine_options": {"text": text, "step_ms": 10}}
            made[respond(client, text, user="other", **LONG_PREFIX, extra_body=options)] = text

    with ThreadPoolExecutor(2) as pool:
        asking = [pool.submit(keep_asking) for _ in range(2)]
        try:
            yield
        finally:
            stop.set()
    assert [one.result() for one in asking] == [None, None]
    assert made and all(client.responses.retrieve(one).output_text == text for one, text in made.items())


def open_stream(client, **fields):
    return client.post(
        "/chat/completions",
        body=endless(**fields),
        cast_to=object,
        stream=True,
        stream_cls=openai.Stream[object],
    )


def test_erase_waits_for_an_older_stream_and_then_leaves_nothing(broker, script_model, tmp_path):
    secret, receipt = unique(), tmp_path / "receipt.json"
    with (
        site_with(broker, script_model, tmp_path, "--retention-minutes", 10) as site,
        short_streams(site.client),
    ):
        client = site.client
        with open_stream(client) as older, open_stream(client, user="zoe", prompt=secret) as running:
            older_id, first = next(older)["id"], respond(client, secret, user="zoe")
            ids = [
                next(running)["id"],
                first,
                respond(client, previous_response_id=first),
                converse(client, secret, user="zoe"),
            ]
            batch = ended(client, submit(client, [line("hers", text=secret, user="zoe"), line("his")]))
            ids.append(site.metrics_record(custom_id="hers")["request_id"])
            assert on_disk(site, broker, secret, ids)

            command = [*TAILRACE, "erase", "--user", "zoe", "--receipt", receipt, *site.kafka_flags]
            erase = Process(command, tmp_path / "erase.log")
            erase.wait_until(lambda: f"Waiting for {older_id}" in erase.log, "the older stream to be named")
            assert not json.loads(receipt.read_text())["is_gone_from_log"]
            # The stream that is in the way can still move, which needs its request.
            site.engines[0].restart()
            assert all("choices" in next(older) for _ in range(120))
        with erase:
            assert erase.wait(180) == 0, erase.log
        assert not on_disk(site, broker, secret, ids)
        assert texts(client, batch) == {"his": "his"}
    told = json.loads(receipt.read_text())
    assert told["is_gone_from_log"] and set(ids) == set(told["ids"]) and "zoe" not in receipt.read_text()


def test_with_no_retention_only_what_is_stored_stays(broker, script_model, tmp_path):
    secret = unique()
    with site_with(broker, script_model, tmp_path, "--retention-minutes", 0) as site:
        client = site.client
        kept = finished(client, client.responses.retrieve(respond(client, "Kept.", background=True))).id
        ids = [respond(client, secret, store=False), converse(client, secret), respond(client, secret)]
        client.responses.delete(ids[-1])
        wait_for(lambda: not on_disk(site, broker, secret, ids), "the text to go", 120, interval=0.5)
        assert [site.metrics_record(one)["status"] for one in ids] == ["completed"] * 3

        opened, *news, _ = map(json.loads, get(f"{site.url}/console/streams/{kept}")[1].splitlines())
        events = [event for one in news for event in one["events"]]
        assert (
            opened["answer_only"] and "".join(text for _, kind, text in events if kind == "text") == "Kept."
        )
        site.pipelines[0].restart().wait_ready()
        assert (
            client.responses.retrieve(respond(client, "Again.", previous_response_id=kept)).output_text
            == "Again."
        )
        assert not site.records("dead-letters")
        assert len({record.value for record in site.records("metrics")}) == 5


def test_the_log_and_the_database_forget_after_their_retentions(broker, script_model, tmp_path):
    secret, flags = unique(), ["--retention-minutes", 0.3, "--store-retention-minutes", 0.05]
    with site_with(broker, script_model, tmp_path, *flags) as site:
        made = respond(site.client, secret)
        wait_for(lambda: get(f"{site.url}/v1/responses/{made}")[0] == 404, "the response to expire")
        wait_for(lambda: any("points" in one for one in site.values("cluster")), "a trim point")
        site.pipelines[0].restart()
        assert any(made.encode() in record.value for record in site.records("tokens"))
        wait_for(lambda: not on_disk(site, broker, secret, [made]), "the text to go", 120, interval=0.5)
        with pytest.raises(openai.NotFoundError):
            respond(site.client, previous_response_id=made)
