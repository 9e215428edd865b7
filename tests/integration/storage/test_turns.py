"""Each turn of a conversation is stored once."""

import time

import openai
import pytest

from tailrace_gateway.storage.stream_store import expire_streams
from tailrace_runtime.database.tables import streams
from tests.harness import get
from tests.harness.postgres import run_on
from tests.integration.api.helpers import says, unique
from tests.integration.dispatch.batches import finished
from tests.integration.storage.support import converse, respond, rows_with


def turn(client, name, previous=None, **fields):
    asked = {"input": f"{name}?", "previous_response_id": previous, **says(f"{name}!"), **fields}
    return client.responses.create(model="m", **asked).id


def conversation(client, *names):
    ids = []
    for name in names:
        ids.append(turn(client, name, ids[-1] if ids else None))
    return ids


def listed(client, response_id):
    return [
        item.content[0].text
        for item in client.responses.input_items.list(response_id, order="asc", limit=100)
    ]


def expire(site, *ids):
    run_on(site.database_url, lambda connection: expire_streams(connection, streams.c.id.in_(ids), 100))


def test_a_turns_text_is_not_stored_again_with_later_turns(site):
    name = unique()
    ids = conversation(site.ann, name, *"bcdef")
    assert listed(site.ann, ids[2]) == [f"{name}?", f"{name}!", "b?", "b!", "c?"]
    stored = str(site.sql("SELECT input, output FROM turns") + site.sql("SELECT start, result FROM streams"))
    assert (stored.count(f"{name}?"), stored.count(f"{name}!")) == (1, 2)


def test_later_turns_go_on_without_a_deleted_one(site):
    secret = unique()
    _, deleted, last = conversation(site.ann, "a", secret, "c")
    ids = [item.id for item in site.ann.responses.input_items.list(last, order="asc")]
    site.ann.responses.delete(deleted)
    assert [item.id for item in site.ann.responses.input_items.list(last, order="asc")] == ids[:2] + ids[4:]
    assert listed(site.ann, turn(site.ann, "d", last)) == ["a?", "a!", "c?", "c!", "d?"]
    assert not rows_with(site, secret)


def test_an_expired_turns_items_stay_only_while_a_later_turn_needs_them(site):
    name = unique()
    first, second, third = conversation(site.ann, name, "b", "c")
    branch = turn(site.ann, "other", first)
    expire(site, first, second)
    with pytest.raises(openai.NotFoundError):
        site.ann.responses.retrieve(first)
    assert listed(site.ann, third) == [f"{name}?", f"{name}!", "b?", "b!", "c?"]
    expire(site, third)
    assert not rows_with(site, second) and listed(site.ann, branch)[0] == f"{name}?"
    site.ann.responses.delete(branch)
    assert not rows_with(site, name)


def test_what_truncation_dropped_stays_dropped(site):
    (model,) = site.ann.models.list()
    long = "x" * (model.max_model_len * 3 // 5)
    first = turn(
        site.ann, "a", input=[{"role": "developer", "content": "Rule"}, {"role": "user", "content": long}]
    )
    second = turn(site.ann, "b", turn(site.ann, "c", first), input=long, truncation="auto")
    assert listed(site.ann, turn(site.ann, "d", second)) == ["Rule", "c?", "c!", long, "b!", "d?"]


def test_a_queued_turn_has_its_earlier_turns(site):
    made = turn(site.ann, "b", turn(site.ann, "a"), background=True)
    direct = turn(site.ann, "b", turn(site.ann, "a"))
    usage = finished(site.ann, site.ann.responses.retrieve(made)).usage
    assert usage.input_tokens == site.ann.responses.retrieve(direct).usage.input_tokens


def test_store_false_reaches_the_database_only_in_the_background_and_for_ten_minutes(site):
    secret = unique()
    respond(site.ann, secret, store=False), converse(site.ann, secret)
    assert not rows_with(site, secret)
    made = finished(site.ann, site.ann.responses.retrieve(respond(site.ann, store=False, background=True)))
    site.sql("UPDATE streams SET ended_ms = :t WHERE id = :id", t=int(time.time() - 601) * 1000, id=made.id)
    with pytest.raises(openai.NotFoundError):
        site.ann.responses.retrieve(made.id)


def test_any_text_can_be_stored_and_asked_for(site):
    odd = "nul \x00, '; DROP TABLE streams; --, %, 潮"
    made = site.ann.responses.create(model="m", input=odd, user=odd, metadata={"note": odd}, **says("Fine."))
    assert listed(site.ann, made.id) == [odd] and site.ann.responses.retrieve(made.id).metadata == {
        "note": odd
    }
    assert site.ann.files.list(after=odd, purpose="batch") is not None
    assert site.ann.batches.list(after=odd) is not None
    assert get(f"{site.url}/ready")[0] == 200
