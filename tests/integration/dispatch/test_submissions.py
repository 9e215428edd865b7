"""Work from Kafka, sent by a third party's client."""

import json
import subprocess
import sys
from pathlib import Path

from confluent_kafka import Producer

from tests.harness import wait_for
from tests.harness.waiting import TIMEOUT
from tests.integration.api.helpers import unique
from tests.integration.dispatch.batches import line, said

EXAMPLE = Path(__file__).parents[3] / "examples/submit.py"


def producer_for(stack, topic, **options):
    producer = Producer({"bootstrap.servers": stack.kafka, **options})
    wait_for(lambda: stack.topic(topic) in producer.list_topics().topics, topic)
    return producer


def ask(stack, values, key_name=None, **options):
    """Returns the records of their answers, in the order of the values."""
    suffix, run = f".{key_name}" if key_name else "", unique().encode()
    producer = producer_for(stack, f"answers{suffix}", **options)
    for number, value in enumerate(values):
        text = json.dumps(value).encode() if isinstance(value, dict) else value
        producer.produce(stack.topic(f"submissions{suffix}"), text, headers={"run": run, "n": str(number)})
    assert not producer.flush(TIMEOUT)

    def answers():
        found = [record for record in stack.records(f"answers{suffix}") if ("run", run) in record.headers]
        return len(found) == len(values) and sorted(found, key=lambda one: int(dict(one.headers)["n"]))

    return wait_for(answers, "the answers")


def test_answers_have_the_key_and_the_headers_of_their_submissions(fleet):
    names = [unique() for _ in range(20)]
    records = ask(fleet, [line(name) for name in names], **{"compression.type": "zstd"})
    assert [record.key.decode() for record in records] == names
    assert [said(json.loads(record.value)) for record in records] == names
    record = fleet.metrics_record(custom_id=names[0])
    assert (record["service_tier"], record["key_name"], record["batch_id"]) == ("batch", None, None)


def test_a_bad_submission_gets_an_error_and_holds_up_no_other(fleet):
    values = [b"\xff not JSON", None, {"model": "m"}, line("url", "/v1/nothing"), line("model", model="x")]
    *bad, good = [json.loads(record.value) for record in ask(fleet, [*values, line("good")])]
    assert [(answer["custom_id"], answer["error"]["code"]) for answer in bad] == [
        (None, "invalid_json_line"),
        (None, "invalid_json_line"),
        (None, "invalid_custom_id"),
        ("url", "invalid_url"),
        ("model", "model_not_found"),
    ]
    assert said(good) == "good"


def test_a_header_that_is_not_text_holds_up_no_other(fleet):
    producer, name = producer_for(fleet, "submissions"), unique()
    for headers in ([(b"\xff", b"")], [("empty", None)]):
        producer.produce(fleet.topic("submissions"), json.dumps(line(name)), partition=0, headers=headers)
        assert not producer.flush(TIMEOUT)
    assert fleet.metrics_record(custom_id=name)["status"] == "completed"


def test_an_answer_that_no_record_can_hold_becomes_an_error(fleet):
    (record,) = ask(fleet, [line("wide", text=None, max_tokens=2000, logprobs=True, top_logprobs=20, n=8)])
    assert json.loads(record.value)["error"]["code"] == "answer_too_large"


def test_the_topics_of_a_key_count_as_that_key(fleet):
    name = unique()
    assert said(json.loads(ask(fleet, [line(name)], "bob")[0].value)) == name
    assert fleet.metrics_record(custom_id=name)["key_name"] == "bob"
    assert name not in [answer["custom_id"] for answer in fleet.values("answers")]
    assert json.loads(ask(fleet, [line("a")], "narrow")[0].value)["error"]["code"] == "model_not_found"


def test_an_aborted_transaction_is_not_run(fleet):
    producer = producer_for(fleet, "submissions", **{"transactional.id": unique()})
    names = [unique(), unique()]
    producer.init_transactions(TIMEOUT)
    for name, end in zip(names, (producer.abort_transaction, producer.commit_transaction), strict=True):
        producer.begin_transaction()
        producer.produce(fleet.topic("submissions"), json.dumps(line(name)), partition=0)
        producer.flush(TIMEOUT)
        end(TIMEOUT)
    fleet.metrics_record(custom_id=names[1])
    assert names[0] not in [record["custom_id"] for record in fleet.values("metrics")]


def test_the_example(fleet):
    command = [sys.executable, EXAMPLE, *fleet.kafka_flags, "--model", "m", "A weir?", "A sluice?"]
    output = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, check=True).stdout
    assert "A weir?\n  Below the wheel" in output and "A sluice?\n  Below the wheel" in output
