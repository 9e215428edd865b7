"""Budgets in tokens and in money."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
import pytest

from tailrace_runtime.database.usage_rows import usage_row, write_rows
from tailrace_schemas.records.ids import StreamAddress, new_stream_id
from tests.harness.postgres import run_on
from tests.harness.waiting import wait_for
from tests.integration.api.helpers import openai_client
from tests.integration.teams.support import Team, completion, get, post, start_batch, tokens_of

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


def spend_all(site, key, clients=24, **fields):
    """Calls both gateways until each client is refused. Returns the answers."""

    def call(number):
        answers = []
        with openai_client(site.gateways[number % 2].url, key) as sdk:
            while True:
                try:
                    answers.append(sdk.completions.create(**completion(**fields)))
                except openai.RateLimitError as error:
                    assert (error.code, error.response.headers["x-should-retry"]) == (
                        "insufficient_quota",
                        "false",
                    )
                    return answers

    with ThreadPoolExecutor(clients) as pool:
        return [answer for some in pool.map(call, range(clients)) for answer in some]


@pytest.mark.parametrize("fields", [{"tokens": 40}, {"tokens": 900, "n": 2}])
def test_a_budget_in_tokens_holds_across_gateways(site, fields):
    team = Team(site)
    assert get(site.gateways[1].url, "/team", team.key).json()["team"]["budget"]["tokens"] is None
    site.admin.projects.update(team.name, extra_body={"settings": {"tokens_per_month": 5000}})
    answers = spend_all(site, team.key, **fields)
    told = sum(answer.usage.total_tokens for answer in answers)
    assert 5000 <= told <= 5250
    assert {choice.finish_reason for answer in answers for choice in answer.choices} == {"length"}
    team.rows(len(answers), status="completed")
    # Refusals stay out of the metrics topic, even those that a worker made.
    assert (tokens_of(team.records()), len(team.records())) == (told, len(answers))
    wait_for(lambda: {row["status"] for row in team.rows()} == {"completed", "refused"})


def test_a_budget_in_money_ends_a_stream_and_can_be_raised(site):
    team, limits = Team(site, cents=300), site.admin.projects.spend_limit
    with pytest.raises(openai.PermissionDeniedError, match="no price"):
        team.sdk.completions.create(**completion(model="free"))
    with pytest.raises(openai.RateLimitError, match="does not cover the prompt"):
        small = Team(site, cents=1)
        small.sdk.completions.create(**completion(prompt="A long prompt. " * 20))
    cut = team.sdk.completions.create(**completion(900, logprobs=1))
    assert 300 <= cut.usage.prompt_tokens / 10 + cut.usage.completion_tokens <= 315
    assert len(cut.choices[0].logprobs.tokens) == cut.usage.completion_tokens
    assert spend_all(site, team.key, clients=2) == []
    wait_for(lambda: limits.retrieve(team.name).enforcement.status == "enforcing")
    assert limits.delete(team.name).deleted
    whole = team.sdk.completions.create(**completion(900))
    assert whole.usage.completion_tokens == 900 and whole.choices[0].text.startswith(cut.choices[0].text)


def test_a_budget_in_the_keys_file_holds(site):
    answers = spend_all(site, "sk-thrifty", clients=4, tokens=20)
    assert 300 <= sum(answer.usage.total_tokens for answer in answers) <= 315
    message = {"model": "m", "max_tokens": 5, "messages": [{"role": "user", "content": "Hi"}]}
    assert (
        post(site.url, "/v1/messages", "sk-thrifty", **message).json()["error"]["type"] == "rate_limit_error"
    )


def test_queued_work_waits_for_its_budget_and_then_finishes(site):
    team = Team(site, cents=50)
    spend_all(site, team.key, clients=1, tokens=900)
    batch_id = start_batch(team.sdk, 60, max_tokens=5)
    response = team.sdk.responses.create(model="m", input="Hi", background=True, max_output_tokens=16)

    def waiting():
        rows = get(site.url, "/team/queue", team.key).json()["data"]
        return sum(row["queued"] for row in rows if row["why"] == "budget_spent")

    wait_for(lambda: waiting() == 61)
    assert len(team.records()) == 1
    team.set_budget(10_000)
    wait_for(lambda: team.sdk.batches.retrieve(batch_id).status == "completed")
    assert team.sdk.batches.retrieve(batch_id).request_counts.completed == 60
    wait_for(lambda: team.sdk.responses.retrieve(response.id).status == "incomplete")


def test_the_row_of_a_refused_stream_goes_although_its_worker_died(site):
    team, then = Team(site), int(time.time() * 1000) - 60_000
    left, holding, queued = (new_stream_id("chatcmpl-", StreamAddress(then, 0, 0)) for _ in range(3))
    row = partial(usage_row, team=team.name, status="waiting", started_ms=then)
    rows = [row(id=left), row(id=holding, held_tokens=5), row(id=queued, is_batch=True)]
    run_on(site.database_url, partial(write_rows, rows=rows))
    wait_for(lambda: {one["id"] for one in team.rows()} == {holding, queued}, interval=0.5)
    site.sql("DELETE FROM usage WHERE team = :team", team=team.name)
