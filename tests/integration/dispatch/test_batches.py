"""`/v1/batches`, with OpenAI's SDK."""

import codecs

import anthropic
import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from tests.harness import get, wait_for
from tests.harness.calls import chat
from tests.integration.api.helpers import HARD_TEXT, body_for, openai_client
from tests.integration.dispatch.batches import (
    assert_billed_once,
    ended,
    jsonl,
    line,
    results,
    submit,
    texts,
    unfinishable_lines,
    with_answers,
)

THREE = jsonl([line("a"), line("b é🌊"), line("c", text="x\u2028y")])
TEXT_OF = {
    "/v1/chat/completions": lambda body: ChatCompletion.model_validate(body).choices[0].message.content,
    "/v1/completions": lambda body: Completion.model_validate(body).choices[0].text,
    "/v1/responses": lambda body: Response.model_validate(body).output_text,
    "/v1/messages": lambda body: anthropic.types.Message.model_validate(body).content[0].text,
}


def test_each_line_is_answered_and_billed_once(fleet, ann, bob):
    names = [f"line-{number}" for number in range(60)]
    made = submit(ann, map(line, names), metadata={"team": "tides"})
    assert made.status == "validating"
    batch = ended(openai_client(fleet.gateways[1].url, "sk-ann"), made)

    assert (batch.status, batch.error_file_id, batch.metadata) == ("completed", None, {"team": "tides"})
    assert batch.request_counts.to_dict() == {"total": 60, "completed": 60, "failed": 0}
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    assert texts(ann, batch) == {name: name for name in names}
    answers = results(ann, batch.output_file_id)
    assert_billed_once(fleet, batch.id, answers)
    usages = [answer["response"]["body"]["usage"] for answer in answers.values()]
    assert batch.usage.total_tokens == sum(usage["total_tokens"] for usage in usages)
    record = fleet.metrics_record(batch_id=batch.id)
    assert (record["service_tier"], record["key_name"]) == ("batch", "ann")

    assert batch.id in [one.id for one in ann.batches.list(limit=1)]
    assert batch.id not in [one.id for one in bob.batches.list()]
    for call in (bob.batches.retrieve, bob.batches.cancel):
        with pytest.raises(openai.NotFoundError):
            call(batch.id)
    with pytest.raises(openai.NotFoundError):
        bob.batches.create(
            input_file_id=batch.input_file_id, endpoint=batch.endpoint, completion_window="24h"
        )
    wait_for(lambda: not list(fleet.folder.glob(f"*/data/{batch.id}/work-*")), "its parts to be removed")


@pytest.mark.parametrize("url", TEXT_OF)
def test_every_api(ann, url):
    body = body_for(url, 100, engine_options={"text": HARD_TEXT})
    batch = ended(ann, submit(ann, [line("a", url, body)], url))
    assert TEXT_OF[url](results(ann, batch.output_file_id)["a"]["response"]["body"]) == HARD_TEXT


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + THREE.replace(b"\n", b"\r\n"),
        b"\n \r\n" + THREE.replace(b"\n", b"\n\n").rstrip(),
        THREE.decode().replace("\n", "\r\n").encode("utf-16"),
    ],
    ids=["bom and crlf", "blank lines and no last newline", "utf-16"],
)
def test_files_as_people_save_them(ann, content):
    assert texts(ann, ended(ann, submit(ann, content))) == {"a": "a", "b é🌊": "b é🌊", "c": "x\u2028y"}


@pytest.mark.parametrize(
    ("content", "errors"),
    [
        (THREE + b"\nid,prompt\n[]\n", [("invalid_json_line", 5), ("invalid_json_line", 6)]),
        (THREE + jsonl([line("a"), {"body": {}}]), [("duplicate_custom_id", 4), ("invalid_custom_id", 5)]),
        (THREE + '{"custom_id": "é"}'.encode("latin-1"), [("invalid_json_line", 4)]),
        (jsonl({"custom_id": str(n)} for n in range(50_001)), [("too_many_lines", 50_001)]),
        (b"\n\n", [("empty_file", None)]),
        (b"", [("empty_file", None)]),
    ],
    ids=["not json lines", "custom ids", "latin-1", "too many", "blank", "empty"],
)
def test_a_bad_file_fails_with_line_numbers_and_nothing_runs(fleet, ann, content, errors):
    batch = ended(ann, submit(ann, content))
    assert batch.status == "failed"
    assert [(error.code, error.line) for error in batch.errors.data] == errors
    assert batch.id not in {record["batch_id"] for record in fleet.values("metrics")}


def test_a_bad_request_fails_alone(ann):
    bad = {
        "temperature": (line("temperature", temperature=-1), 400),
        "model": (line("model", model="never-served"), 404),
        "url": (line("url", "/v1/completions"), 400),
        "stream": (line("stream", stream=True), 400),
        "body": ({"custom_id": "body", "body": "Hello"}, 400),
        "step_ms": (line("step_ms", step_ms=-1), 400),
        "failed": (line("failed", body=chat(engine_options={"fail_after": 1})), 500),
    }
    batch = ended(ann, submit(ann, [*(one for one, _ in bad.values()), line("good")]))
    assert (batch.status, batch.request_counts.failed) == ("completed", len(bad))
    assert texts(ann, batch) == {"good": "good"}
    errors = results(ann, batch.error_file_id)
    for cause, (_, status) in bad.items():
        assert errors[cause]["response"]["status_code"] == status
        assert cause in errors[cause]["response"]["body"]["error"]["message"]


def test_a_batch_keeps_to_the_models_of_its_key(fleet):
    client = openai_client(fleet.url, "sk-narrow")
    batch = ended(client, submit(client, [line("a")]))
    assert results(client, batch.error_file_id)["a"]["error"]["code"] == "model_not_found"


def test_cancelling_keeps_what_is_finished(fleet, ann):
    """A line for a model without engines holds up no other, and counts as that model's backlog."""
    waiting = unfinishable_lines()
    batch = with_answers(ann, submit(ann, [*waiting, line("a"), line("b")]), 2)
    metrics = f"{fleet.dispatchers[0].url}/metrics"
    for backlog in ('{model="later"} 40.0', '{model="m"} 1.0'):
        wait_for(lambda backlog=backlog: f"tailrace_queue_backlog{backlog}" in get(metrics)[1], backlog)
    ann.files.delete(batch.input_file_id)

    assert ann.batches.cancel(batch.id).status == "cancelling"
    batch = ended(ann, batch)
    assert (batch.status, texts(ann, batch)) == ("cancelled", {"a": "a", "b": "b"})
    errors = {name: one["error"]["code"] for name, one in results(ann, batch.error_file_id).items()}
    assert errors == {one["custom_id"]: "batch_cancelled" for one in waiting}
    assert ann.batches.cancel(batch.id) == batch
    wait_for(lambda: "tailrace_engine_choices 0" in get(f"{fleet.engines[0].url}/metrics")[1], "the engine")
    wait_for(lambda: 'tailrace_queue_backlog{model="m"} 0.0' in get(metrics)[1], "no backlog")
