"""Teams, keys and limits, through the admin client of OpenAI's SDK."""

import re
import time

import httpx
import openai
import pytest

from tests.harness.waiting import wait_for
from tests.integration.api.helpers import openai_client
from tests.integration.storage.support import respond, rows_with
from tests.integration.teams.support import ADMIN_KEY, Team, completion, get, post, start_batch

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


def statuses(site, key):
    return [get(gateway.url, "/v1/models", key).status_code for gateway in site.gateways]


def test_a_new_key_works_on_every_gateway_at_once_and_is_stored_only_as_a_hash(site):
    team = Team(site)
    assert statuses(site, team.key) == [200, 200]
    answer = team.sdk.completions.create(**completion())
    record = site.metrics_record(answer.id)
    assert (record["key_name"], record["key_id"]) == (team.name, team.account.api_key.id)
    (listed,) = site.admin.projects.api_keys.list(team.name)
    assert (listed.owner.service_account.id, listed.redacted_value[-4:]) == (team.account.id, team.key[-4:])
    assert rows_with(site, team.key[6:], ADMIN_KEY) == []
    assert not any(team.key in service.log for service in site.services)


@pytest.mark.parametrize("how", ["key", "account", "archive", "expiry"])
def test_a_revoked_key_stops_working_everywhere(site, how):
    team, projects = Team(site), site.admin.projects
    assert statuses(site, team.key) == [200, 200]
    key_id = team.account.api_key.id
    if how == "key":
        assert projects.api_keys.delete(key_id, project_id=team.name).deleted
    elif how == "account":
        assert projects.service_accounts.delete(team.account.id, project_id=team.name).deleted
    elif how == "archive":
        assert projects.archive(team.name).status == "archived"
    else:
        assert projects.api_keys.update(key_id, project_id=team.name, expires_in_seconds=1).expires_at
    assert how == "expiry" or statuses(site, team.key)[0] == 401
    wait_for(lambda: statuses(site, team.key) == [401, 401])


def test_a_name_is_never_used_again(site):
    projects, team = site.admin.projects, Team(site)
    projects.archive(team.name)
    assert team.name not in [project.id for project in projects.list(limit=2)]
    assert {team.name, "filed"} <= {project.id for project in projects.list(limit=2, include_archived=True)}
    for name in (team.name, "filed"):
        with pytest.raises(openai.ConflictError, match="never used again"):
            projects.create(name=name)
    with pytest.raises(openai.ConflictError, match="archived"):
        projects.service_accounts.create(team.name, name="late")


def test_a_name_may_be_any_printable_text(site):
    name = "<b>Søk '%?#{}"
    assert site.admin.projects.retrieve(site.admin.projects.create(name=name).id).name == name


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("", {"name": "a/b"}, 400, "slash"),
        ("", {"name": "a\0"}, 400, "printable"),
        ("", {"name": "x" * 65}, 400, "64"),
        ("", {"name": "x", "settings": {"wieght": 1}}, 400, "settings.wieght"),
        ("/TEAM", {"name": "other"}, 400, "renamed"),
        ("/filed", {"settings": {"weight": 2}}, 409, "keys file"),
        ("/no%00ne/spend_limit", {"threshold_amount": 1}, 404, "no project"),
        ("/TEAM/spend_limit", {"threshold_amount": -1}, 400, "threshold_amount"),
        ("/TEAM/spend_limit", {"threshold_amount": 1, "currency": "EUR"}, 400, "currency"),
        (
            "/TEAM/service_accounts",
            {"name": "a", "spend_limit": {"threshold_amount": 1}},
            400,
            "not supported",
        ),
        ("/TEAM/rate_limits/rl-all", {"max_requests_per_1_day": 5}, 400, "not supported"),
        ("/TEAM/api_keys/none", {}, 404, "no api key"),
    ],
)
def test_a_bad_change_names_its_cause(site, path, body, status, cause):
    path = path.replace("TEAM", Team(site).name) if "TEAM" in path else path
    answer = post(site.url, f"/v1/organization/projects{path}", **body)
    assert answer.status_code == status and cause in answer.json()["error"]["message"]


def test_a_rate_limit_and_a_list_of_models_take_effect(site):
    team, projects = Team(site), site.admin.projects

    def visible():
        return [model.id for model in team.sdk.models.list()]

    projects.model_permissions.update(team.name, mode="deny_list", model_ids=["m"])
    assert visible() == ["free"] and projects.model_permissions.retrieve(team.name).api_model_ids == ["m"]
    with pytest.raises(openai.NotFoundError):
        team.sdk.completions.create(**completion())
    projects.model_permissions.update(team.name, mode="allow_list", model_ids=["m"])
    assert visible() == ["m"]
    projects.model_permissions.delete(team.name)
    assert visible() == ["free", "m"]

    (limit,) = projects.rate_limits.list_rate_limits(team.name)
    projects.rate_limits.update_rate_limit(limit.id, project_id=team.name, max_requests_per_1_minute=1)
    team.sdk.completions.create(**completion())
    with pytest.raises(openai.RateLimitError, match="1 requests per minute"):
        team.sdk.completions.create(**completion())


def test_a_team_without_a_key_has_its_batch_paused_until_it_has_one_again(site):
    team, projects = Team(site, max_concurrent_requests=1), site.admin.projects
    batch_id = start_batch(team.sdk, 6, max_tokens=20, engine_options={"step_ms": 25})
    projects.api_keys.delete(team.account.api_key.id, project_id=team.name)

    def why():
        return [
            row["why"] for row in get(site.url, "/admin/queue").json()["data"] if row["team"] == team.name
        ]

    wait_for(lambda: why() == ["no_key"])
    key = projects.service_accounts.api_keys.create(team.account.id, project_id=team.name).value
    sdk = openai_client(site.url, key)
    wait_for(lambda: sdk.batches.retrieve(batch_id).status == "completed")
    assert sdk.batches.retrieve(batch_id).request_counts.completed == 6


def test_what_an_operator_does_is_logged(site):
    team = Team(site, cents=5)
    for _ in range(2):
        get(site.url, "/admin/requests", team=team.name, user="zoe-in-audit")
    mine = [one for one in get(site.url, "/admin/audit", limit=50).json()["data"] if team.name in str(one)]
    project = f"POST /v1/organization/projects/{team.name}"
    assert [one["action"] for one in reversed(mine)] == [
        "POST /v1/organization/projects",
        f"{project}/service_accounts",
        f"{project}/spend_limit",
        "GET /admin/requests",
    ]
    assert mine[1]["details"]["threshold_amount"] == 5 and mine[1]["at_ms"] >= team.began * 1000
    assert rows_with(site, "zoe-in-audit") == []


def test_no_route_lets_a_caller_reach_what_is_not_theirs(site):
    """Each route of the document is called with the ids of one team's things."""
    owner, other, bystander = Team(site), Team(site), Team(site)
    batch = owner.sdk.batches.retrieve(start_batch(owner.sdk, 1))
    line = {
        "custom_id": "a",
        "params": {"model": "m", "max_tokens": 1, "messages": [{"role": "user", "content": "Hi"}]},
    }
    ids = {
        "/v1/files": batch.input_file_id,
        "/v1/batches": batch.id,
        "/v1/messages/batches": post(site.url, "/v1/messages/batches", owner.key, requests=[line]).json()[
            "id"
        ],
        "/v1/conversations": owner.sdk.conversations.create(metadata={"about": "private matter"}).id,
        "/v1/models": "m",
        "": respond(owner.sdk, "A private matter", extra_headers={"Tailrace-Resumable": "true"}),
    }
    owner.rows(3, status="completed")
    theirs = [owner.name, owner.account.id, "private matter", *(one for one in ids.values() if one != "m")]
    paths = httpx.get(f"{site.url}/openapi.json").json()["paths"]
    routes = [(method, path, one.get("security")) for path in paths for method, one in paths[path].items()]
    routes += [("get", f"/console/{path}", None) for path in ("cluster", "usage", "streams/{id}")]
    routes.append(("post", "/console/streams/{id}/cancel", None))
    assert len(routes) > 70

    def call(method, template, key):
        own_id = next(one for prefix, one in ids.items() if template.startswith(prefix))
        path = re.sub(r"\{\w+\}", own_id, template.replace("{project_id}", owner.name))
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        return httpx.request(method, site.url + path, headers=headers, json={} if method == "post" else None)

    for method, path, security in routes:
        is_operators = path.startswith(("/admin/", "/v1/organization/"))
        nobody, stranger = call(method, path, None), call(method, path, other.key)
        assert nobody.status_code == (200 if security == [] else 401), path
        if is_operators:
            assert stranger.status_code == call(method, path, owner.key).status_code == 403, path
        elif "{" in path and not path.startswith("/v1/models"):
            assert stranger.status_code == 404, path
        else:
            # The other team's own list has the ids that it has guessed.
            seen = call(method, path, bystander.key).text + nobody.text
            assert not [one for one in theirs if one in seen], path
        if security != [] and not is_operators and not path.startswith("/console/"):
            assert call(method, path, ADMIN_KEY).status_code == 403, path
    assert get(site.url, "/team/requests", other.key, team=owner.name).status_code == 403
    assert get(site.url, "/team/requests", other.key, after=ids[""]).status_code == 400
    assert owner.sdk.responses.retrieve(ids[""]).output_text == "A private matter"
    assert '"type":"news"' in get(site.url, f"/console/streams/{ids['']}").text
    assert f"GET /console/streams/{ids['']}" in get(site.url, "/admin/audit").text


def test_a_key_of_the_file_expires(site):
    file = site.folder / "keys.toml"
    before, soon = file.read_text(), time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() - 1))
    file.write_text(
        f'{before}[old]\nkey = "sk-old"\nexpires = {soon}\n[new]\nkey = "sk-new"\nexpires = 2999-01-01\n'
    )
    wait_for(lambda: statuses(site, "sk-new") == [200, 200])
    assert "has expired" in get(site.url, "/v1/models", "sk-old").json()["error"]["message"]
    file.write_text(before)
