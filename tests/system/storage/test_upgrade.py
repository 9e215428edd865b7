"""What the release with the queue stored in Kafka and in the file store is imported, even through a kill."""

import json

import openai
import pytest

from tailrace_schemas.records.ids import StreamAddress, new_stream_id
from tests.harness import get, run, wait_for
from tests.harness.calls import CHAT, chat
from tests.harness.releases import QUEUE_RELEASE, install_release
from tests.integration.api.helpers import anthropic_client, http_client, openai_client, unique
from tests.integration.dispatch.batches import (
    assert_billed_once,
    ended,
    finished,
    line,
    results,
    submit,
    texts,
    with_answers,
)
from tests.integration.dispatch.test_message_batches import outcomes
from tests.integration.dispatch.test_message_batches import request as request_of
from tests.integration.storage.support import holders, respond, rows_with, store_of

NAMES = [f"The line {number}" for number in range(20)]


def add_ballast(site, like):
    """Makes the import long enough to be killed in the middle."""
    records = [one for one in site.records("results") if one.key.startswith(like.encode())]
    for number in range(12):
        copy = new_stream_id("resp_", StreamAddress(records[0].timestamp + number, 0, 0))
        start = json.loads(records[0].value.replace(like.encode(), copy.encode())) | {
            "ballast": [[]] * 200_000
        }
        site.produce("results", json.dumps(start).encode(), f"{copy}/start".encode(), 0)


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_everything_opens(database, request, new_stack, broker, script_model, tmp_path_factory):
    site, secret = new_stack, unique()
    old = install_release(QUEUE_RELEASE, tmp_path_factory.mktemp("release"))
    flags = [*site.files_flags, "--queued-models", "later"]
    site.add_script_engine(script_model, "--max-num-seqs", 2, "--retention-hours", 2, env=old).wait_ready()
    (
        site.add_pipeline(env=old),
        site.add_gateway(*site.files_flags, env=old),
        site.add_dispatcher(*flags, env=old),
    )
    url = site.wait_ready().url
    wait_for(lambda: json.loads(get(f"{url}/console/usage")[1])["has_dispatcher"])
    with openai_client(url) as client, http_client(url) as http, anthropic_client(url) as claude:
        first = respond(client, secret, user="zoe")
        second = respond(client, "Second.", previous_response_id=first, tools=[])
        client.responses.delete(deleted := respond(client, "Deleted."))
        resumable = http.post(
            CHAT, json=chat(stream=True, n=2, user="zoe"), headers={"Tailrace-Resumable": "true"}
        ).text
        stream_id = json.loads(resumable.partition("data: ")[2].splitlines()[0])["id"]
        done = ended(client, submit(client, [line("good"), line("bad", top_p=7)], metadata={"a": "b"}))
        message_batch = claude.messages.batches.create(requests=[request_of("a")])
        outcomes(claude.messages.batches, message_batch)
        site.produce("submissions", json.dumps(line("early")).encode(), partition=0)
        wait_for(lambda: any(one.key.startswith(b"progress/submissions") for one in site.records("queue")))
        waiting = respond(client, "Later.", model="later", background=True)
        half_done = with_answers(client, submit(client, [line(name, step_ms=60) for name in NAMES]), 3)
        paths = [
            *(
                f"/v1/responses/{one}{more}"
                for one in (first, second)
                for more in ("", "/input_items", "?stream=true")
            ),
            *(f"/v1/streams/{stream_id}", f"/v1/batches/{done.id}", f"/v1/responses/{deleted}", "/v1/files"),
            *(f"/v1/files/{done.error_file_id}/content", f"/v1/messages/batches/{message_batch.id}/results"),
        ]
        before = [get(url + path) for path in paths]
    site.close()
    add_ballast(site, first)
    site.produce("submissions", json.dumps(line("late")).encode(), partition=0)

    if database == "postgresql":
        site.database_flags = ["--database-url", request.getfixturevalue("postgres").new_database()]
    killed = site.add_gateway(*site.files_flags)
    killed.wait_until(lambda: "Importing" in killed.log and site.sql("SELECT 1 FROM streams"), interval=0.01)
    killed.kill()
    assert site.sql("SELECT imported_from FROM installation") == [(None,)]
    typo = site.add_gateway("--files-url", (site.folder / "typo").as_uri())
    assert typo.wait() == 2 and "is in the queue, but not in the store" in typo.log
    typo.kill()

    url = site.add_gateway(*site.files_flags).url
    site.add_pipeline(), site.add_script_engine(script_model, "--served-model-name", "later")
    site.wait_ready()
    assert [get(url + path) for path in paths] == before
    site.add_dispatcher(*site.files_flags)
    with openai_client(url) as client:
        half_done = ended(client, half_done)
        assert texts(client, half_done) == {name: name for name in NAMES}
        assert_billed_once(site, half_done.id, results(client, half_done.output_file_id))
        assert finished(client, client.responses.retrieve(waiting)).output_text == "Later."
        wait_for(lambda: len(site.records("answers")) > 1, "the later submission's answer")
        assert sorted(one["custom_id"] for one in site.values("answers")) == ["early", "late"]
        assert site.values("cluster")[0]["retention_ms"] == 7_200_000

        assert {stream_id, first, second} <= set(
            run("erase", "--user", "zoe", "--dry-run", *site.kafka_flags, *site.database_flags).stdout.split()
        )
        for one in (first, *(copy for (copy,) in site.sql("SELECT id FROM streams WHERE ended_ms IS NULL"))):
            client.responses.delete(one)
        assert len(client.responses.input_items.list(second).data) == 1 and not rows_with(site, secret)
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(first)
    lanes = list((broker.folder / "kafka-log").glob(f"{site.topic('results')}-*"))
    wait_for(lambda: not any(holders(lane, secret) for lane in lanes), "the old topic's text to go")
    wait_for(
        lambda: {path.name for path in store_of(site).iterdir()} == {"data", "markers"},
        "the old listings to go",
    )
