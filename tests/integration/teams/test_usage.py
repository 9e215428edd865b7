"""The list of requests, usage and costs."""

import contextlib
import json
import time

import openai
import pytest

from tests.harness.waiting import wait_for
from tests.integration.replay.test_metrics import metrics, produce
from tests.integration.storage.support import rows_with
from tests.integration.teams.support import Team, completion, get, post, start_batch

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

# Gateways remove usage rows that are older than the metrics topic's retention.
NOON_S = int(time.time()) // 86_400 * 86_400 - 12 * 3600


def results(page):
    return [result for bucket in page.data for result in bucket.results]


def test_usage_and_costs_equal_what_clients_were_told(site):
    team, usage = Team(site), site.admin.usage
    answers = [team.sdk.completions.create(**completion(7, user=user)) for user in ("ann", "ann", "bob")]
    team.sdk.completions.create(**completion(3, model="free"))
    start_batch(team.sdk, 2, max_tokens=4)
    team.rows(6, status="completed")
    prompt, mine = answers[0].usage.prompt_tokens, {"start_time": team.began, "project_ids": [team.name]}

    for width in ("1m", "1h", "1d"):
        found = results(usage.completions(**mine, bucket_width=width))
        totals = [
            sum(getattr(one, name) for one in found)
            for name in ("num_model_requests", "input_tokens", "output_tokens")
        ]
        assert totals == [6, 6 * prompt, 32]
    by_user = results(usage.completions(**mine, group_by=["user_id", "model"], batch=False))
    assert [(one.model, one.user_id, one.output_tokens) for one in by_user] == [
        ("free", None, 3),
        ("m", "ann", 14),
        ("m", "bob", 7),
    ]
    costs = results(usage.costs(**mine, group_by=["line_item", "project_id"]))
    expected = 3 * (prompt * 0.001 + 0.07) + 2 * (prompt * 0.001 + 0.04) / 2
    assert [(one.project_id, one.line_item, one.amount.value) for one in costs] == [
        (team.name, "free", 0),
        (team.name, "m", pytest.approx(expected)),
    ]
    assert sum(record["cost"] or 0 for record in team.records()) == pytest.approx(expected)
    assert results(usage.embeddings(**mine)) == []
    (own,) = get(site.url, "/team/usage", team.key).json()["data"]
    assert (own["requests"], own["unpriced"], own["cost"]) == (6, 1, pytest.approx(expected))
    assert get(site.url, "/team", team.key).json()["team"]["budget"]["spent_tokens"] == 6 * prompt + 32


def test_each_record_counts_once_in_its_own_bucket(site):
    """Request n begins n minutes after yesterday's noon, and has n tokens."""
    name = Team(site).name

    def record_of(n, **fields):
        return metrics(n, key_name=name, started_at_ms=(NOON_S + n * 60) * 1000.0, **fields)

    records = [record_of(n, request_id=f"{name}-{n:03}", user="a\0b") for n in range(200)]
    odd = [record_of(1, replayed=True), record_of(2, prompt_tokens=1 << 63), {"key_name": 1}]
    for lane, some in enumerate(([*odd, *records[:3], records[150]], records[:3])):
        for record in some:
            site.produce("metrics", json.dumps(record).encode(), partition=lane)
    produce(site, records)

    def total(**query):
        found = get(site.url, "/admin/usage", team=name, **query).json()["data"]
        return sum(row["completion_tokens"] for row in found)

    wait_for(lambda: total() == sum(range(200)))
    half_past = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(NOON_S + 1800))
    assert total(since=half_past, until=NOON_S + 3 * 3600 + 600) == sum(range(30, 190))
    assert total(user="a\0b", model="b") == sum(range(1, 200, 2))
    query = {
        "start_time": NOON_S + 1800,
        "end_time": NOON_S + 4 * 3600,
        "bucket_width": "1h",
        "limit": 3,
    }
    first = site.admin.usage.completions(**query, project_ids=[name])
    rest = site.admin.usage.completions(**query, project_ids=[name], page=first.next_page)
    assert (first.has_more, rest.has_more, first.data[0].start_time) == (True, False, query["start_time"])
    hours = [range(30, 60), range(60, 120), range(120, 180), range(180, 200)]
    assert [one.output_tokens for one in results(first) + results(rest)] == list(map(sum, hours))

    listed, after, page = [], {}, {"has_more": True}
    while page["has_more"]:
        page = get(site.url, "/admin/requests", team=name, limit=70, **after).json()
        listed, after = listed + page["data"], {"after": page["last_id"]}
    assert [row["completion_tokens"] for row in listed] == list(reversed(range(200)))


def test_every_request_is_found_by_its_outcome_and_no_row_has_its_text(site):
    team, secret = Team(site), "a private matter"
    team.sdk.completions.create(**completion(prompt=secret))
    for bad in (
        {"model": "absent", "user": "ann"},
        {"max_tokens": -1},
        {"extra_body": {"engine_options": {"fail_after": 2}}},
        {"extra_body": {"structured_outputs": {"regex": f"({secret}"}}},
    ):
        with pytest.raises(openai.APIStatusError):
            team.sdk.completions.create(**completion(prompt=secret) | bad)
    with team.sdk.completions.create(**completion(900, step_ms=100, stream=True)) as stream:
        running_id = next(stream).id
        assert [row["id"] for row in team.rows(status="running")] == [running_id]
    wait_for(lambda: len(team.rows(6, status=["completed", "refused", "failed", "cancelled"])) == 6)
    rows = team.rows()
    assert [row["status"] for row in rows] == [
        "cancelled",
        "refused",
        "failed",
        "refused",
        "refused",
        "completed",
    ]
    assert [rows[4][name] for name in ("code", "model", "user")] == ["model_not_found", "absent", "ann"]
    assert "max_tokens" in rows[3]["message"] and rows[2]["message"] and rows[2]["completion_tokens"] == 2
    assert "private" not in str(rows) and len(team.records()) == 3
    assert get(site.url, "/team/requests", team.key).json()["data"] == rows


def test_a_flood_of_refusals_is_counted(site):
    team = Team(site)
    with contextlib.closing(team.sdk):
        for _ in range(100):
            with pytest.raises(openai.NotFoundError):
                team.sdk.completions.create(**completion(model="absent"))
    wait_for(lambda: sum(row["requests"] for row in team.rows()) == 100)
    # The flood may span two minutes.
    assert len(team.rows()) <= 40 and team.records() == []


def test_an_operator_cancels_any_teams_stream_queued_response_and_batch(site):
    team = Team(site, tokens_per_month=1_000_000, max_concurrent_requests=1)
    with team.sdk.completions.create(**completion(900, step_ms=100, stream=True)) as stream:
        stream_id = next(stream).id
        assert post(site.gateways[1].url, f"/admin/requests/{stream_id}/cancel").json()["team"] == team.name
        with pytest.raises(openai.APIError, match="operator_cancelled"):
            list(stream)
    batch_id = start_batch(team.sdk, 5, max_tokens=900, engine_options={"step_ms": 100})
    team.rows(status="running")
    waiting = team.sdk.responses.create(model="m", input="Hi", background=True)
    assert [row["id"] for row in team.rows(status="waiting")] == [waiting.id]
    assert [one["requests"] for one in get(site.url, "/team/queue", team.key).json()["batches"]] == [5]
    for item_id in (waiting.id, batch_id):
        assert post(site.url, f"/admin/requests/{item_id}/cancel").json()["status"] in (
            "cancelling",
            "cancelled",
        )
    wait_for(lambda: team.sdk.batches.retrieve(batch_id).status == "cancelled")
    assert team.sdk.responses.retrieve(waiting.id).status == "cancelled"
    assert len(team.rows(3, status="cancelled")) == 3
    assert post(site.url, "/admin/requests/nonsense/cancel").status_code == 404


def test_erasing_a_user_takes_the_name_out_and_leaves_the_bill(site, erase):
    team, user = Team(site), f"user-{time.time_ns()}"
    for name in (user, "kept"):
        team.sdk.completions.create(**completion(user=name))
    with pytest.raises(openai.NotFoundError):
        team.sdk.completions.create(**completion(user=user, model="absent"))
    wait_for(lambda: [row["status"] for row in team.rows(2, user=user)] == ["refused", "completed"])
    erase("--user", user, "--key", team.name)
    assert rows_with(site, user) == []
    assert [row["user"] for row in team.rows()] == [None, "kept", None]
    assert get(site.url, "/admin/usage", team=team.name).json()["data"][0]["completion_tokens"] == 10


@pytest.mark.parametrize(
    "query", [{"since": "yesterday"}, {"status": "done"}, {"taem": "a"}, {"limit": 5000}, {"after": "x"}]
)
def test_a_bad_query_names_its_parameter(site, query):
    answer = get(site.url, "/admin/requests", **query)
    assert answer.status_code == 400 and answer.json()["error"]["param"].startswith(*query)
