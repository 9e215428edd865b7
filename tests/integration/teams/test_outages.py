"""Teams, budgets and usage while processes and the database die."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.harness import Stack, run
from tests.harness.postgres import Postgres
from tests.harness.waiting import wait_for
from tests.integration.api.helpers import openai_client
from tests.integration.teams.support import Team, completion, get, start_site, tokens_of

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


def counted(site, team):
    return tokens_of(get(site.url, "/admin/usage", team=team.name).json().get("data", []))


def test_a_budget_and_usage_are_exact_through_a_workers_death_and_a_restore(
    new_stack, script_model, tmp_path
):
    site = start_site(new_stack, script_model)
    team = Team(site, tokens_per_month=3000)
    where = [*site.kafka_flags, *site.files_flags]
    assert run("backup", "-o", tmp_path / "early.zip", *where).returncode == 0
    with ThreadPoolExecutor(10) as pool:
        calls = [pool.submit(team.sdk.completions.create, **completion(900, step_ms=10)) for _ in range(10)]
        team.rows(10, status=["running", "completed"])
        site.pipelines[0].restart()
        told = sum(call.result().usage.total_tokens for call in calls)
    assert 3000 <= told <= 3150
    wait_for(lambda: counted(site, team) == told)

    restored = run("restore", tmp_path / "early.zip", "--replace", *where)
    assert restored.returncode == 0, restored.stderr
    wait_for(lambda: counted(site, team) == told)
    site.gateways[0].restart()
    site.wait_ready()
    with pytest.raises(openai.RateLimitError, match="spent its budget"):
        team.sdk.completions.create(**completion())

    site.delete_topic("metrics")
    site.create_topic("metrics", 8)
    other = Team(site)
    answer = other.sdk.completions.create(**completion())
    wait_for(lambda: counted(site, other) == answer.usage.total_tokens)


def test_without_the_database_a_budget_lasts_for_a_slice_and_no_door_opens(broker, script_model, tmp_path):
    with (
        Postgres(tmp_path) as postgres,
        Stack(broker, tmp_path, database_url=postgres.wait_ready().url()) as site,
    ):
        start_site(site, script_model)
        limited, unlimited = Team(site, tokens_per_month=100_000), Team(site)
        limited.sdk.completions.create(**completion())
        limited.rows(status="completed")
        small, slow = Team(site, tokens_per_month=3000), completion(200, step_ms=60)
        stored = small.sdk.responses.create(
            model="m", input="Go", stream=True, max_output_tokens=200, extra_body=slow["extra_body"]
        )
        unstored = small.sdk.completions.create(**slow, stream=True)
        next(unstored)
        small.rows(2, status="running")
        postgres.kill()

        with pytest.raises(openai.APIError, match="budget cannot be checked"):
            list(unstored)
        told = 0
        with pytest.raises(openai.InternalServerError, match="budget cannot be checked") as refusal:
            while told < 10_000:
                told += limited.sdk.completions.create(**completion(100)).usage.total_tokens
        assert refusal.value.status_code == 503 and 500 <= told <= 2000
        assert unlimited.sdk.completions.create(**completion()).usage.completion_tokens == 5

        bare, filed = site.add_gateway().wait_ready(), site.add_gateway(*site.keys_flags).wait_ready()
        assert [get(bare.url, "/v1/models", key).status_code for key in (None, "x", unlimited.key)] == [
            401,
            401,
            503,
        ]
        assert openai_client(filed.url, "sk-filed").completions.create(**completion())
        with pytest.raises(openai.InternalServerError, match="budget cannot be checked"):
            openai_client(filed.url, "sk-thrifty").completions.create(**completion())

        postgres.restart()
        wait_for(lambda: get(bare.url, "/v1/models", unlimited.key).status_code == 200)
        assert (
            get(bare.url, "/admin/requests", unlimited.key)
            .json()["error"]["message"]
            .endswith("no --admin-key.")
        )
        wait_for(lambda: told < counted(site, limited) == tokens_of(limited.records()))
        *_, last = stored
        assert (last.response.error, last.response.usage.output_tokens) == (None, 200)
