"""What the first release stored opens after its processes are stopped and replaced."""

import json

from tests.harness import Stack, get, run, wait_for
from tests.harness.calls import CHAT, chat
from tests.harness.releases import FIRST_RELEASE, install_release
from tests.integration.api.helpers import http_client
from tests.system.clusters.support import delete, store, stored_text
from tests.system.stack.support import assert_serves

PREFIX = "upgraded"


def grant_printed_acls(secured, env):
    assert run("topics", "--create", "--prefix", PREFIX, "--lanes", 2, env=env).returncode == 0
    rules = json.loads(run("topics", "--json", "--prefix", PREFIX, env=env).stdout)["acls"]
    for user in rules.keys() & {"gateway", "pipeline", "engine", "dispatcher"}:
        secured.grant(user, rules[user])


def test_responses_stay_stored_or_deleted(secured, script_model, tmp_path, tmp_path_factory):
    first_release = install_release(FIRST_RELEASE, tmp_path_factory.mktemp("release"))
    grant_printed_acls(secured, secured.login("admin") | first_release)
    # The test reads the topics as a superuser, and the services get the way in that has ACLs.
    with Stack(secured, tmp_path, "--kafka", secured.sasl, prefix=PREFIX) as stack:

        def start(release):
            stack.add_script_engine(script_model, env=secured.login("engine") | release)
            stack.add_pipeline(env=secured.login("pipeline") | release)
            stack.add_gateway(env=secured.login("gateway") | release)
            return stack.wait_ready().url

        url = start(first_release)
        kept, deleted = store(url, "Kept."), store(url, "Deleted.")
        delete(url, deleted)
        with http_client(url) as http:
            resumable = http.post(CHAT, json=chat(stream=True), headers={"Tailrace-Resumable": "true"}).text
        wait_for(stack.commits, "a checkpoint")
        assert [service.terminate() for service in stack.services] == [0, 0, 0]

        flags = ["--prefix", PREFIX, "--port", 0, "--kafka-wait", 5]
        too_early = run("gateway", *flags, env=secured.login("gateway"))
        sentence = too_early.stderr.splitlines()[-1]
        assert too_early.returncode == 2
        assert f"{PREFIX}.cluster" in sentence and "`tailrace topics --create`" in sentence

        grant_printed_acls(secured, secured.login("admin"))
        url = start({})
        assert [stored_text(url, one) for one in (deleted, kept)] == [404, "Kept."]
        stream_id = json.loads(resumable.partition("data: ")[2].splitlines()[0])["id"]
        assert get(f"{url}/v1/streams/{stream_id}") == (200, resumable)
        wait_for(lambda: not stack.records("results"), "the old topic to be emptied")
        assert stack.values("cluster")[0]["retention_ms"] == 86_400_000
        recorded = run("record", deleted, *stack.kafka_flags)
        assert recorded.returncode == 2 and "has been deleted" in recorded.stderr
        assert_serves(url)
        assert not stack.records("dead-letters")

        # This user may do all that a pipeline does, except trim.
        assert stack.pipelines[-1].terminate() == 0
        rules = json.loads(run("topics", "--json", "--prefix", PREFIX, env=secured.login("admin")).stdout)[
            "acls"
        ]
        secured.grant(
            "dispatcher",
            [rule | {"operations": {*rule["operations"]} - {"Delete"}} for rule in rules["pipeline"]],
        )
        worker = stack.add_pipeline(env=secured.login("dispatcher"))
        worker.wait_until(lambda: "refuses to trim" in worker.log and "after 24 hours" in worker.log)
        erased = run("erase", "--id", kept, *stack.kafka_flags)
        assert erased.returncode == 1 and "Kafka's own retention removes it by 20" in erased.stderr
        assert stored_text(url, kept) == 404
