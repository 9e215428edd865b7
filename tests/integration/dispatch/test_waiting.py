"""Queued work outlives the processes that it passes through."""

import json

import pytest

from tests.harness import get, wait_for
from tests.harness.topics import expire_records
from tests.harness.waiting import block_on
from tests.integration.dispatch.batches import (
    assert_billed_once,
    billed,
    ended,
    finished,
    line,
    make_overdue,
    results,
    said,
    submit,
    texts,
    unfinishable_lines,
    with_answers,
)


@pytest.fixture
def client(fragile):
    yield fragile.client
    for service in fragile.services:
        if service.returncode is not None:
            service.restart()
    fragile.wait_ready()


def background(client, text, step_ms=0):
    options = {"engine_options": {"text": text, "step_ms": step_ms}}
    return client.responses.create(model="m", input="Hi", background=True, extra_body=options)


def test_all_three_kinds_get_one_answer_through_kills(fragile, client):
    names = [f"The line with the number {number}" for number in range(40)]
    for name in names:
        fragile.produce("submissions", json.dumps(line(name, step_ms=20)).encode())
    responses = {name: background(client, name, 20) for name in names}
    batch = submit(client, [line(name, step_ms=20) for name in names])

    with_answers(client, batch, 3)
    fragile.dispatchers[0].restart()
    with_answers(client, batch, 12)
    fragile.engines[0].restart(), fragile.pipelines[0].restart()

    batch = ended(client, batch)
    assert texts(client, batch) == {name: name for name in names}
    assert_billed_once(fragile, batch.id, results(client, batch.output_file_id))
    assert [finished(client, response).output_text for response in responses.values()] == names
    wait_for(lambda: len({record.key for record in fragile.records("answers")}) == len(names), "the answers")
    answers = [json.loads(value) for value in {record.value for record in fragile.records("answers")}]
    assert sorted(map(said, answers)) == sorted(names)
    ids = {answer["custom_id"]: {answer["response"]["request_id"]} for answer in answers}
    wait_for(
        lambda: billed(fragile, None) == ids | {None: {one.id for one in responses.values()}}, "the bills"
    )


def test_work_waits_for_an_engine_for_longer_than_the_short_lived_topics(fragile, client):
    fragile.engines[0].terminate()
    wait_for(lambda: not client.models.list().data, "the model to go")
    fragile.dispatchers[0].terminate()
    fragile.dispatchers[0].restart().wait_ready()
    wait_for(lambda: json.loads(get(f"{fragile.url}/console/usage")[1])["has_dispatcher"], "the dispatcher")
    batch, response = submit(client, [line("a")]), background(client, "Back.")
    metrics = f"{fragile.dispatchers[0].url}/metrics"
    wait_for(lambda: 'tailrace_queue_backlog{model="m"} 2.0' in get(metrics)[1], "the backlog")
    for topic in ("requests", "tokens", "clean"):
        for partition in range(2):
            block_on(expire_records(fragile.kafka, fragile.topic(topic), partition))
    assert client.responses.retrieve(response.id).status == "queued"

    fragile.engines[0].restart()
    assert texts(client, ended(client, batch)) == {"a": "a"}
    assert finished(client, response).output_text == "Back."


def test_expiry_keeps_what_is_finished(fragile, client):
    batch = with_answers(client, submit(client, [line("a"), *unfinishable_lines()]), 1)
    response = client.responses.create(model="later", input="Hi", background=True)
    fragile.dispatchers[0].terminate()
    make_overdue(fragile, batch.id), make_overdue(fragile, response.id)
    fragile.dispatchers[0].restart()

    batch = ended(client, batch)
    assert (batch.status, texts(client, batch)) == ("expired", {"a": "a"})
    assert [one["error"]["code"] for one in results(client, batch.error_file_id).values()] == [
        "batch_expired"
    ] * 41
    response = finished(client, response)
    assert response.status == "failed" and "24 hours" in response.error.message
