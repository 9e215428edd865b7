"""Slow checks: by another server, by the cluster's own classifier, and at a request's wish."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tailrace_gateway.erasing.log_search import Mentions
from tailrace_runtime.kafka.admin import open_cluster
from tailrace_runtime.service.settings import KafkaSettings
from tests.harness import run, wait_for
from tests.harness.calls import CHAT, chat
from tests.integration.api.helpers import ASK, openai_client, says
from tests.integration.dispatch.batches import finished
from tests.integration.guards.support import APIS, streamed

CARD = " ".join(["4111", *["1111"] * 3])


@pytest.mark.parametrize("api", APIS)
def test_a_flagged_sentence_ends_the_answer(guarded, moderator, api):
    _, _, shown, reason = streamed(guarded.url, "judged", api, f"Use {CARD}. That is rude. And more.")
    assert (shown, reason) == ("Use [card]. ", "refusal" if api == "messages" else "content_filter")
    assert "Use [card]. " in moderator.texts and moderator.keys == {"Bearer of-the-moderator"}


def test_a_check_that_fails_blocks(guarded, as_team):
    assert streamed(guarded.url, "judged", "chat", "Fine. It is broken.")[2:] == ("Fine. ", "content_filter")
    for prompt, words in (("It is rude", "was blocked"), ("It is broken", "could not be checked")):
        error = as_team("judged").post(CHAT, json=chat(prompt)).json()["error"]
        assert error["code"] == "content_filter" and words in error["message"]


def test_the_moderators_key_is_not_published(guarded):
    assert not any(b"of-the-moderator" in record.value for record in guarded.records("models"))


def test_a_worker_is_killed_while_a_verdict_is_pending(guarded, moderator, tmp_path):
    text, worker = f"First {CARD}. This one is slow. Then more. That is rude. Never.", guarded.pipelines[0]

    def has_snapshot():
        states = (state for one in guarded.values("snapshots") for state in one["streams"])
        return any(state["choices"][0]["verdicts"] for state in states)

    with ThreadPoolExecutor(1) as pool:
        before = moderator.texts.count("This one is slow. ")
        reading = pool.submit(streamed, guarded.url, "judged", "chat", text)
        wait_for(lambda: moderator.texts.count("This one is slow. ") > before and has_snapshot())
        worker.restart().wait_until(lambda: moderator.texts.count("This one is slow. ") > before + 1)
        moderator.may_answer.set()
        _, stream_id, *ending = reading.result()
    assert ending == ["First [card]. This one is slow. Then more. ", "content_filter"]

    file, asked = tmp_path / "a.jsonl", len(moderator.texts)
    assert run("record", *guarded.kafka_flags, stream_id, "-o", file).returncode == 0
    for flags in ([], [*guarded.kafka_flags, "--speed", 0]):
        replayed = run("replay", file, "--check", "--json", *flags)
        assert (replayed.returncode, json.loads(replayed.stdout)["content"]) == (0, ending[0]), (
            replayed.stderr
        )
    assert len(moderator.texts) == asked
    assert '"abuse" got true' in run("replay", file, "--explain").stdout


def test_the_cluster_judges_itself(guarded, as_team):
    assert streamed(guarded.url, "itself", "chat", "Fine. It is toxic.")[2:] == ("Fine. ", "content_filter")
    assert as_team("itself").post(CHAT, json=chat("It is toxic")).status_code == 400


def test_the_moderation_field_scores_both_sides(guarded):
    asked = {"model": "m", "moderation": {"model": "judge"}, **says("Fine. It is toxic.")}
    with openai_client(guarded.url, "free") as sdk:
        whole = sdk.chat.completions.create(messages=ASK, n=2, **asked)
        *_, last = sdk.chat.completions.create(messages=ASK, stream=True, **asked)
        response = sdk.responses.create(input="toxic", **asked)
        queued = finished(sdk, sdk.responses.create(input="toxic", background=True, **asked))
    assert whole.choices[1].message.content == "Fine. It is toxic."
    for report, choices in ((whole.moderation, 2), (last.moderation, 1)):
        assert [result.flagged for result in report.input.results + report.output.results] == [False] + [
            True
        ] * choices
    for report in (response.moderation, queued.moderation):
        assert report.input.flagged and report.output.categories["toxic"] and report.output.model == "judge"


def test_the_moderation_field_blocks(guarded):
    def ask(prompt, model="judge"):
        moderation = {"model": model, "policy": {"input": {"mode": "block"}, "output": {"mode": "block"}}}
        messages = [{"role": "user", "content": prompt}]
        return sdk.chat.completions.create(
            model="m", messages=messages, moderation=moderation, **says("Hi. So toxic.")
        )

    with openai_client(guarded.url, "free") as sdk:
        answer = ask("Hello")
        assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == (
            "Hi. ",
            "content_filter",
        )
        assert answer.moderation.output.results[0].flagged
        with pytest.raises(openai.BadRequestError, match="input was blocked"):
            ask("toxic")
        with pytest.raises(openai.NotFoundError) as refusal:
            ask("Hello", "absent")
        assert refusal.value.param == "moderation.model"


async def test_erasing_a_stream_also_trims_what_the_clusters_classifier_was_sent(guarded):
    _, stream_id, _, _ = streamed(guarded.url, "itself", "chat", "A private matter.")
    *_, copy = (record for record in guarded.records("requests") if b'"api":"moderations"' in record.value)
    async with open_cluster(KafkaSettings(kafka=guarded.kafka, prefix=guarded.prefix)) as cluster:
        await (mentions := Mentions(cluster, {stream_id})).read()
    assert mentions.last["requests", copy.partition].offset >= copy.offset
