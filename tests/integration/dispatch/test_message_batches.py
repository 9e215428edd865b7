"""`/v1/messages/batches`, with Anthropic's SDK."""

import anthropic
import pytest

from tests.harness import wait_for
from tests.harness.calls import chat
from tests.integration.api.helpers import HARD_TEXT, anthropic_client


@pytest.fixture
def batches(fleet):
    with anthropic_client(fleet.url, "sk-ann") as client:
        yield client.messages.batches


def request(custom_id, **fields):
    return {"custom_id": custom_id, "params": chat(**{"max_tokens": 100, **fields})}


def outcomes(batches, batch):
    wait_for(lambda: batches.retrieve(batch.id).processing_status == "ended", "the batch to end")
    return {one.custom_id: one.result for one in batches.results(batch.id)}


def test_a_batch_from_its_making_to_its_deletion(fleet, batches):
    batch = batches.create(
        requests=[request("good", text=HARD_TEXT, temperature=0.5), request("bad", top_p=7)]
    )
    assert (batch.processing_status, batch.request_counts.processing) == ("in_progress", 2)
    found = outcomes(batches, batch)
    assert found["good"].message.content[0].text == HARD_TEXT
    assert found["bad"].error.error.type == "invalid_request_error"
    counts = batches.retrieve(batch.id).request_counts
    assert (counts.processing, counts.succeeded, counts.errored) == (0, 1, 1)
    assert fleet.metrics_record(batch_id=batch.id)["custom_id"] == "good"

    with pytest.raises(anthropic.NotFoundError):
        anthropic_client(fleet.url, "sk-bob").messages.batches.retrieve(batch.id)
    assert batches.delete(batch.id).id == batch.id
    with pytest.raises(anthropic.NotFoundError):
        batches.retrieve(batch.id)


def test_cancelling(fleet, batches):
    batch = batches.create(requests=[request("later", model="later"), request("now")])
    fleet.metrics_record(batch_id=batch.id)
    with pytest.raises(anthropic.BadRequestError, match="Cancel it first"):
        batches.delete(batch.id)
    assert batches.cancel(batch.id).processing_status == "canceling"
    kinds = {name: result.type for name, result in outcomes(batches, batch).items()}
    assert kinds == {"later": "canceled", "now": "succeeded"}


def test_pages_go_both_ways(batches):
    made = [batches.create(requests=[request("a")]).id for _ in range(4)]
    assert [one.id for one in batches.list(limit=3)][:4] == made[::-1]
    assert [one.id for one in batches.list(limit=2, before_id=made[0]).data] == [made[2], made[1]]


def test_a_body_may_be_larger_than_that_of_one_request(batches):
    ballast = {"metadata": {"user_id": "u"}, "ignored": "x" * (4 << 20)}
    batch = batches.create(requests=[request(f"r{number}", **ballast) for number in range(9)])
    assert [result.type for result in outcomes(batches, batch).values()] == ["succeeded"] * 9


@pytest.mark.parametrize(
    ("requests", "cause"),
    [
        ([], "at least one"),
        ([request("a"), request("a")], r"requests\[1\]` repeats"),
        ([request("a"), request("")], r"requests\[1\].*custom_id"),
        ([{"custom_id": "a"}], "params"),
    ],
)
def test_a_bad_body_names_the_request(batches, requests, cause):
    with pytest.raises(anthropic.BadRequestError, match=cause):
        batches.create(requests=requests)
