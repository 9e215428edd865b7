"""The database or the file store is down, empty or the wrong one."""

import shutil
from contextlib import contextmanager

import openai
import pytest

from tests.harness import Postgres, Stack, get, run, wait_for
from tests.harness.ports import free_port
from tests.harness.postgres import sql
from tests.integration.api.helpers import openai_client, says, unique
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
from tests.integration.storage.support import converse, holders, respond, rows_with, store_of
from tests.system.faults.stacks import frozen

NAMES = [f"The line {number}" for number in range(16)]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Postgres(tmp_path_factory.mktemp("postgres")) as server:
        yield server.wait_ready()


@pytest.fixture(scope="module")
def site(broker, server, script_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("outages")
    with Stack(broker, folder, "--lanes", 2, database_url=server.new_database()) as stack:
        stack.add_script_engine(script_model, "--max-num-seqs", 4), stack.add_pipeline()
        stack.add_gateway(*stack.files_flags), stack.add_dispatcher(*stack.files_flags)
        with openai_client(stack.wait_ready().url) as stack.client:
            yield stack


def running_batch(site, names=NAMES):
    return with_answers(site.client, submit(site.client, [line(name, step_ms=60) for name in names]), 2)


def assert_finishes(site, batch):
    batch = ended(site.client, batch)
    assert texts(site.client, batch) == {name: name for name in NAMES}
    assert_billed_once(site, batch.id, results(site.client, batch.output_file_id))


def assert_unavailable(*calls):
    for call in calls:
        with pytest.raises(openai.InternalServerError) as refusal:
            call()
        assert refusal.value.status_code == 503


def refusal_of(site, role, *flags):
    port = ["--port" if role == "gateway" else "--status-port", free_port()]
    result = run(role, *site.kafka_flags, *port, *flags)
    assert result.returncode == 2, result.stderr
    return result.stderr.splitlines()[-1]


@contextmanager
def unmounted(folder):
    away = folder.rename(folder.with_name("away"))
    folder.mkdir()
    try:
        yield
    finally:
        shutil.rmtree(folder)
        away.rename(folder)


def test_chats_go_on_while_postgresql_is_dead_and_nothing_is_lost(site, server):
    client, text = site.client, "x" * 30
    earlier, queued, batch = (
        respond(client, "Earlier."),
        respond(client, text, background=True),
        running_batch(site),
    )
    slow = {"engine_options": {"text": text, "step_ms": 50}}
    events = client.responses.create(model="m", input="Go", stream=True, extra_body=slow)
    next(events)
    server.kill()
    # Processes can even start without it.
    site.pipelines[0].restart().wait_ready()
    with site.add_gateway().wait_ready() as second, openai_client(second.url) as other:
        for sdk in (client, other):
            assert converse(sdk) and respond(sdk, store=False)
            assert_unavailable(lambda sdk=sdk: respond(sdk), lambda sdk=sdk: sdk.responses.retrieve(earlier))
        assert_unavailable(client.files.list, lambda: client.responses.delete(earlier))
        assert "tailrace_database_up 0.0" in get(f"{site.url}/metrics")[1]

        server.restart().wait_ready()
        last = [*events][-1].response
        wait_for(lambda: all(get(f"{one.url}/v1/responses/{earlier}")[0] == 200 for one in site.gateways))
        assert last.output_text == other.responses.retrieve(last.id).output_text == text
        second.terminate()
    assert finished(client, client.responses.retrieve(queued)).output_text == text
    assert_finishes(site, batch)


def test_a_wrong_database_is_refused_and_left_as_it_is(site, server, tmp_path):
    empty, missing = server.new_database(), tmp_path / "typo.sqlite"
    assert "is empty, but this cluster has one" in refusal_of(site, "pipeline", "--database-url", empty)
    assert "tailrace adopt database" in refusal_of(site, "gateway", "--database-url", f"sqlite:///{missing}")
    assert "has a database elsewhere" in refusal_of(site, "dispatcher")
    assert not sql(empty, "SELECT 1 FROM pg_tables WHERE schemaname = 'public'") and not missing.exists()

    password = unique()
    absent = server.url("absent").replace("@", f":{password}@")
    sentence = refusal_of(site, "gateway", "--database-url", absent)
    assert 'database "absent" does not exist' in sentence and password not in sentence
    another_cluster = ["--prefix", f"{site.prefix}-staging", "--lanes", 1, *site.database_flags]
    assert "is not the one that this cluster uses" in refusal_of(site, "dispatcher", *another_cluster)
    assert site.client.responses.retrieve(respond(site.client)).output_text == "Fine."


def test_a_folder_that_is_empty_for_a_while_loses_nothing(site):
    client = site.client
    doomed, batch = (
        client.files.create(file=(secret := unique()).encode(), purpose="batch"),
        running_batch(site),
    )
    with unmounted(store_of(site)):
        wait_for(lambda: "Mount it" in get(f"{site.dispatchers[0].url}/ready")[1], "the dispatcher to say so")
        assert_unavailable(
            lambda: client.files.content(batch.input_file_id),
            lambda: client.files.create(file=b"{}", purpose="batch"),
        )
        client.files.delete(doomed.id)
        assert finished(client, client.responses.retrieve(respond(client, background=True))).output_text
        assert not list(store_of(site).iterdir())
    assert_finishes(site, batch)
    wait_for(lambda: not holders(store_of(site), secret), "the deleted file to go")


def test_a_dispatcher_without_the_store_holds_up_no_batch(site, tmp_path):
    typo = tmp_path / "typo"
    flags = [*site.database_flags, "--files-url", typo.as_uri()]
    assert "correct --files-url" in refusal_of(site, "dispatcher", *flags) and not typo.exists()
    with site.add_dispatcher().wait_ready() as second:
        batches = [submit(site.client, [line("a")]) for _ in range(12)]
        assert [texts(site.client, ended(site.client, one)) for one in batches] == [{"a": "a"}] * 12
        second.terminate()


def test_a_frozen_dispatcher_does_not_bring_an_erased_batch_back(site, monkeypatch):
    secret = unique()[:8]
    batch = running_batch(site, [f"{secret} {number}" for number in range(16)])
    with frozen(site.dispatchers[0]):
        assert (
            run(
                "erase",
                "--id",
                batch.id,
                batch.input_file_id,
                *site.kafka_flags,
                *site.database_flags,
                timeout=180,
            ).returncode
            == 0
        )
    assert_finishes(site, running_batch(site))
    assert not holders(store_of(site), secret) and not rows_with(site, secret)


def test_a_new_store_and_database_can_be_adopted(site, server, tmp_path):
    """It comes last, since the stack's own services then exit."""
    flags = ["--files-url", (tmp_path / "files").as_uri()]
    lost = site.client.files.create(file=b"{}", purpose="batch")
    assert run("adopt", "files", *flags, *site.kafka_flags, *site.database_flags).returncode == 0
    with openai_client(site.add_gateway(*flags).wait_ready().url) as client:
        assert client.files.content(client.files.create(file=b"{}", purpose="batch").id).content == b"{}"
        with pytest.raises(openai.NotFoundError):
            client.files.content(lost.id)

    site.database_flags[1] = server.new_database()
    assert run("adopt", "database", *site.kafka_flags, *site.database_flags).returncode == 0
    assert [service.wait() for service in (site.pipelines[0], site.gateways[0])] == [2, 2]
    site.add_pipeline()
    with openai_client(site.add_gateway(*flags).wait_ready().url) as client:
        assert client.responses.create(model="m", input="Hi", **says("New.")).output_text == "New."
