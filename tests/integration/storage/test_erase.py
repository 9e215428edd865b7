"""Deleting through the APIs, and `tailrace erase`."""

import json

import openai
import pytest

from tests.harness import wait_for
from tests.harness.calls import endless
from tests.harness.topics import expire_records
from tests.harness.waiting import block_on
from tests.integration.api.helpers import APIS, anthropic_client, body_for, http_client, unique
from tests.integration.dispatch.batches import (
    ended,
    endless_line,
    is_queued,
    jsonl,
    line,
    results,
    submit,
    texts,
    with_answers,
)
from tests.integration.dispatch.test_message_batches import outcomes, request
from tests.integration.storage.support import converse, holders, opened, respond, rows_with, store_of

RESUMABLE = {"extra_headers": {"Tailrace-Resumable": "true"}}


def assert_unrecordable(record, *ids):
    result = record(*ids)
    assert (result.code, result.out, result.err.count("has been deleted")) == (2, "", len(ids))


def test_a_deleted_response_is_neither_recorded_nor_replayed(site, record, cli, tmp_path):
    secret = unique()
    kept, deleted = respond(site.ann), respond(site.ann, secret)
    site.metrics_record(deleted)
    (file := tmp_path / "earlier.jsonl").write_text(record(kept, deleted).out)
    assert secret in file.read_text()

    site.ann.responses.delete(deleted)
    assert_unrecordable(record, deleted)
    both, latest = record(kept, deleted), record("--key", "ann", "--limit", 1)
    assert (both.code, latest.code, both.out) == (1, 0, latest.out)
    assert json.loads(both.out)["opened"]["id"] == kept
    replayed = cli("replay", file, *site.kafka_flags, *site.database_flags, "--speed", 0, "--json")
    assert [json.loads(one)["content"] for one in replayed.lines] == ["Fine."]
    assert "Leaving out 1 deleted stream" in replayed.err


def test_by_id_and_again(site, erase, record):
    ann = site.ann
    stored, unstored, resumable = respond(ann), converse(ann), converse(ann, **RESUMABLE)
    item, other = ann.responses.retrieve(stored).output[0].id, respond(ann)
    file = ann.files.create(
        file=b"{}", purpose="batch", expires_after={"anchor": "created_at", "seconds": 3600}
    )
    ids = [stored, unstored, resumable, file.id]

    assert set(erase("--id", *ids, "--dry-run").lines) == set(ids)
    assert ann.responses.retrieve(stored) and ann.files.retrieve(file.id)
    assert set(erase("--id", *ids).lines) == set(ids)
    for call in (
        lambda: ann.responses.retrieve(stored),
        lambda: ann.responses.input_items.list(stored),
        lambda: respond(ann, previous_response_id=stored),
        lambda: respond(ann, input=[{"type": "item_reference", "id": item}]),
        lambda: ann.get(f"/streams/{resumable}", cast_to=str),
        lambda: ann.get(f"{site.url}/console/streams/{stored}", cast_to=str),
        lambda: ann.files.content(file.id),
    ):
        with pytest.raises(openai.NotFoundError):
            call()
    assert_unrecordable(record, stored, unstored, resumable)
    assert not holders(store_of(site), file.id)
    assert ann.responses.retrieve(other).output_text == "Fine."

    again = erase("--id", *ids)
    assert again.lines == [] and "3 streams had been deleted before" in again.err


def test_by_user(site, erase, record):
    ann, user, secret = site.ann, 'Zoë "z" 潮', unique()
    theirs = {respond(ann, user=user), converse(ann, user=user), converse(ann, safety_identifier=user)}
    others = [respond(ann, user=f"{user}2"), converse(ann), respond(site.bob, user=user)]
    theirs.add(waiting := respond(ann, model="later", background=True, user=user))
    mixed = ended(ann, submit(ann, [line("theirs", text=secret, user=user), line("another's")]))
    unused = ann.files.create(
        file=jsonl([line(secret, user=user)]).decode().encode("utf-16"), purpose="batch"
    )
    unrelated = ended(ann, submit(ann, [line("a", user="other")]))
    theirs |= {
        *opened(site, batch_id=mixed.id, user=user),
        mixed.id,
        mixed.input_file_id,
        mixed.output_file_id,
        unused.id,
    }

    with ann.post(
        "/chat/completions",
        body=endless(user=user),
        cast_to=object,
        stream=True,
        stream_cls=openai.Stream[object],
    ) as running:
        theirs.add(running_id := next(running)["id"])
        assert set(erase("--user", user, "--key", "ann").lines) == theirs
        with pytest.raises(openai.APIError, match="erased"):
            list(running)
    assert [site.metrics_record(one)["status"] for one in (running_id, waiting)] == ["cancelled"] * 2
    wait_for(lambda: not is_queued(site, waiting), "the dispatcher to drop the response")
    assert_unrecordable(record, *(one for one in theirs if one.startswith(("resp_", "chatcmpl-"))))
    assert not holders(store_of(site), secret, unused.id) and not rows_with(site, secret)
    assert texts(ann, mixed) == {"another's": "another's"}
    assert ann.files.content(mixed.input_file_id).json() == line("another's")
    assert ann.files.retrieve(mixed.input_file_id).bytes == len(jsonl([line("another's")]))
    assert record(*others).code == 0 and ann.files.content(unrelated.output_file_id).content
    assert site.metrics_record(batch_id=mixed.id, user=user)["completion_tokens"] > 0


def namings(user):
    """Each way to name a user, beside other names and alone."""
    return [
        {"metadata": {"user_id": user}},
        {"user": "another", "safety_identifier": user},
        {"user": "another", "safety_identifier": "a third", "metadata": {"user_id": user}},
    ]


def post(site, path, headers=None, **fields):
    """Returns the id of the answer."""
    with http_client(site.url) as http:
        headers = {"Authorization": "Bearer sk-ann", **(headers or {})}
        return http.post(path, json=body_for(path, **fields), headers=headers).raise_for_status().json()["id"]


def test_every_name_of_a_user_is_found_on_every_api(site, erase, record):
    user = unique()
    theirs = {post(site, path, **fields) for path in APIS for fields in namings(user)}
    theirs |= {respond(site.ann, model="later", background=True, **fields) for fields in namings(user)}
    other = post(site, "/v1/responses", user="another", metadata={"friend": user})
    assert set(erase("--user", user).lines) == theirs
    assert_unrecordable(record, *theirs)
    assert site.ann.responses.retrieve(other).id == other


def test_a_name_that_was_cut_to_its_limit_is_found(site, erase):
    user = unique() + "x" * 2000
    stream = converse(site.ann, safety_identifier=user)
    assert erase("--user", user).lines == [stream]


def test_further_names_are_shown_only_where_identities_are(site, record):
    user = unique()
    ids = [post(site, path, **namings(user)[-1]) for path in APIS]
    for stream in ids:
        assert user not in json.dumps(site.metrics_record(stream))
        assert user not in site.ann.get(f"{site.url}/console/streams/{stream}", cast_to=str)
    private, whole = record(*ids).lines, record(*ids, "--identities").lines
    assert [user in one for one in private + whole] == [False] * len(ids) + [True] * len(ids)


def test_what_is_stored_is_found_after_its_tokens_have_expired(site, erase):
    user = unique()
    fields = namings(user)[-1]
    theirs = {post(site, path, RESUMABLE["extra_headers"], **fields) for path in APIS}
    with anthropic_client(site.url, "sk-ann") as client:
        batch = client.messages.batches.create(requests=[request("a", **fields)])
        theirs |= {batch.id, outcomes(client.messages.batches, batch)["a"].message.id}
    for stream in theirs - {batch.id}:
        site.metrics_record(stream)
    for lane in range(2):
        block_on(expire_records(site.kafka, site.topic("tokens"), lane))
    assert set(erase("--user", user).lines) == theirs


def test_a_running_batch_loses_only_that_users_lines(site, erase):
    ann, user, secret = site.ann, unique(), unique()
    theirs = [
        line("done", text=secret, user=user),
        line("refused", text=secret, user=user, top_p=7),
        line("running", text=None, step_ms=200, max_tokens=5000, user=user),
        line("waiting", text=secret, user=user, model="later"),
    ]
    others = [line("first"), line("slow", text="x" * 40, step_ms=100)]
    batch = with_answers(ann, submit(ann, [*theirs, *others]), 2)
    erase("--user", user)
    batch = ended(ann, batch)
    assert texts(ann, batch) == {"first": "first", "slow": "x" * 40} and not results(ann, batch.error_file_id)
    assert (batch.request_counts.total, batch.request_counts.completed + batch.request_counts.failed) == (
        6,
        6,
    )
    assert site.metrics_record(batch_id=batch.id, custom_id="running")["status"] == "cancelled"
    assert len(opened(site, batch_id=batch.id, custom_id="slow")) == 1
    assert not holders(store_of(site), secret, user) and not rows_with(site, secret, user)


def test_results_are_found_after_the_input_is_gone(site, erase):
    user, secret = unique(), unique()
    batch = ended(site.ann, submit(site.ann, [line("a"), line(secret, user=user, top_p=7)]))
    site.ann.files.delete(batch.input_file_id)
    with anthropic_client(site.url, "sk-ann") as client:
        requests = [request("a"), request("b", text=secret, metadata={"user_id": user})]
        messages = client.messages.batches.create(requests=requests)
        outcomes(client.messages.batches, messages)
        assert {batch.error_file_id, messages.id} <= set(erase("--user", user, "--dry-run").lines)
        assert holders(store_of(site), secret)
        erase("--user", user)
        assert list(outcomes(client.messages.batches, messages)) == ["a"]
    assert texts(site.ann, batch) == {"a": "a"} and not results(site.ann, batch.error_file_id)
    assert not holders(store_of(site), secret)


def test_the_turns_that_continue_a_users_go_too(site, erase):
    ann, user, secret = site.ann, unique(), unique()
    before = respond(ann, "Before.")
    theirs = respond(ann, secret, user=user, previous_response_id=before)
    item = ann.responses.retrieve(theirs).output[0].id
    after = respond(ann, previous_response_id=theirs)
    later = [
        respond(ann, previous_response_id=after, user="another"),
        respond(ann, previous_response_id=after, store=False),
        respond(ann, input=[{"type": "item_reference", "id": item}]),
    ]
    ann.responses.delete(after)
    assert set(erase("--user", user).lines) == {theirs, *later}
    assert ann.responses.retrieve(before).output_text == "Before." and not rows_with(site, secret)


def test_a_receipt_has_no_text_and_spares_what_came_later(site, erase, tmp_path):
    user, receipt = unique(), tmp_path / "receipt.json"
    first = respond(site.ann, user, user=user)
    erase("--user", user, "--receipt", receipt)
    assert user not in receipt.read_text() and json.loads(receipt.read_text())["ids"] == [first]
    later = respond(site.ann, user=user)
    receipt.write_text("\ufeff" + receipt.read_text().replace("\n", "\r\n"), encoding="utf-16-le")
    assert erase("--apply", receipt).lines == []
    assert site.ann.responses.retrieve(later)


def test_by_key_stops_a_running_batch(site, erase, record):
    cat, secret = site.cat, unique()
    other = site.bob.files.create(file=b"{}", purpose="batch")
    batch = submit(cat, [line("done", text=secret), endless_line("endless"), line("later", model="later")])
    with_answers(cat, batch, 1)
    wait_for(lambda: len(opened(site, batch_id=batch.id)) == 2, "the second line to begin")
    streams = {converse(cat), *opened(site, batch_id=batch.id)}

    assert set(erase("--key", "cat").lines) == {*streams, batch.id, batch.input_file_id}
    assert not cat.batches.list().data and not cat.files.list().data
    wait_for(lambda: not is_queued(site, batch.id), "the dispatcher to drop the batch")
    assert site.metrics_record(batch_id=batch.id, custom_id="endless")["status"] == "cancelled"
    assert not holders(store_of(site), secret, batch.id)
    assert opened(site, key_name="cat") == streams
    assert_unrecordable(record, *streams)
    assert site.bob.files.retrieve(other.id)


def test_a_batch_by_id_takes_its_results_and_streams(site, erase, record):
    batch = ended(site.bob, submit(site.bob, [line("good"), line("bad", top_p=7)]))
    (stream,) = opened(site, batch_id=batch.id)
    result = erase("--id", batch.id)
    assert set(result.lines) == {stream, batch.id, batch.output_file_id, batch.error_file_id}
    assert f"input file {batch.input_file_id} stays" in result.err
    assert not holders(store_of(site), batch.id, batch.output_file_id, batch.error_file_id)
    assert_unrecordable(record, stream)


def test_an_erased_line_is_not_run_again(site, erase):
    batch = submit(site.bob, [endless_line("endless")])
    (stream,) = wait_for(lambda: opened(site, batch_id=batch.id), "the line to begin")
    assert f"input of {batch.id} keeps" in erase("--id", stream).err
    errors = site.bob.files.content(ended(site.bob, batch).error_file_id)
    assert errors.json()["error"]["code"] == "erased"
    assert opened(site, batch_id=batch.id) == {stream}


def test_deleting_a_message_batch_leaves_nothing(site, record):
    secret = unique()
    with anthropic_client(site.url, "sk-bob") as client:
        batches = client.messages.batches
        batch = batches.create(requests=[request("a", text=secret)])
        stream = outcomes(batches, batch)["a"].message.id
        # As a dispatcher leaves it that is killed while it writes.
        ((path,),) = site.sql("SELECT results_path FROM batches WHERE id = :id", id=batch.id)
        (store_of(site) / f"{path}#1").write_text(secret)
        batches.delete(batch.id)
    assert not holders(store_of(site), secret, batch.id)
    assert_unrecordable(record, stream)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "Name what to erase"),
        (["--user", ""], "--user is empty"),
        (["--user", "zoe", "--key", " "], "--key is empty"),
        (["--id", "../files"], "'../files' is not the id"),
        (["--id", "file-" + "0" * 35, "--key", "ann"], "not by both"),
        (["--key", "ann", "--files-url", "file:///no/such/folder"], "is empty, or is not the one"),
        (["--key", "ann", "--database-url", "sqlite:////no/such/file"], "is empty, but this cluster has one"),
        (["--key", "ann", "--database-url", "mysql://host/name"], "must be sqlite:///PATH or postgresql://"),
        (["--key", "ann", "--receipt", "/no/such/receipt.json"], "its folder does not exist"),
        (["--apply", __file__], "is not a receipt from `tailrace erase --receipt` (not JSON"),
    ],
)
def test_a_mistake_is_named(site, cli, flags, cause):
    result = cli("erase", *site.kafka_flags, *site.database_flags, *flags, TAILRACE_KEY="ann")
    assert (result.code, result.out, result.err.count("\n")) == (2, "", 1)
    assert cause in result.err
