"""Background responses, when a dispatcher runs."""

import openai
import pytest

from tests.integration.api.helpers import openai_client, says
from tests.integration.dispatch.batches import finished


def test_it_is_queued_and_then_answered_on_any_gateway(fleet, ann, bob):
    made = ann.responses.create(model="m", input="Tide?", background=True, **says("At noon."))
    assert made.status == "queued"
    response = finished(openai_client(fleet.gateways[1].url, "sk-ann"), made)
    assert (response.status, response.output_text, response.background) == ("completed", "At noon.", True)
    assert ann.responses.input_items.list(made.id).data[0].content[0].text == "Tide?"
    record = fleet.metrics_record(made.id)
    assert (record["service_tier"], record["key_name"]) == ("batch", "ann")
    assert record["completion_tokens"] == response.usage.output_tokens
    with pytest.raises(openai.NotFoundError):
        bob.responses.retrieve(made.id)

    more = {"model": "m", "input": "Sure?", "previous_response_id": made.id, **says("Yes.")}
    assert finished(ann, ann.responses.create(**more, background=True)).usage.input_tokens == (
        ann.responses.create(**more).usage.input_tokens
    )


def test_it_streams_and_can_be_read_again(ann):
    events = list(
        ann.responses.create(model="m", input="Hi", background=True, stream=True, **says("At noon."))
    )
    assert (events[0].response.status, events[-1].response.output_text) == ("queued", "At noon.")
    assert [event.sequence_number for event in events] == list(range(len(events)))
    again = ann.responses.retrieve(events[0].response.id, stream=True, starting_after=2)
    assert [event.type for event in again] == [event.type for event in events[3:]]


def test_a_mistake_is_refused_at_once(ann):
    with pytest.raises(openai.NotFoundError):
        ann.responses.create(model="never-served", input="Hi", background=True)
    for model in ("m", "later"):
        with pytest.raises(openai.BadRequestError, match="temperature"):
            ann.responses.create(model=model, input="Hi", background=True, temperature=-1)


def test_one_that_waits_can_be_cancelled_or_deleted(ann):
    first, second = [ann.responses.create(model="later", input="Hi", background=True) for _ in range(2)]
    with ann.responses.retrieve(first.id, stream=True) as events:
        assert next(events).response.status == ann.responses.retrieve(first.id).status == "queued"
        assert ann.responses.cancel(first.id).status == "cancelled"
        assert list(events)[-1].response.status == "cancelled"
    ann.responses.delete(second.id)
    with pytest.raises(openai.NotFoundError):
        ann.responses.retrieve(second.id)
