"""`tailrace teams` and `tailrace requests`."""

import csv
import json
from functools import partial

import pytest

from tailrace.commands import requests
from tailrace_gateway.teams.prices import read_prices
from tailrace_runtime.service.settings import EngineSettings
from tests.harness.ports import free_port
from tests.harness.waiting import wait_for
from tests.integration.api.helpers import openai_client
from tests.integration.teams.support import ADMIN_KEY, Team, completion, get
from tests.system.stack.support import ROOT


@pytest.fixture
def operator(site, cli):
    return partial(cli, TAILRACE_URL=site.url, TAILRACE_ADMIN_KEY=ADMIN_KEY)


def rows_of(command, *words, **wanted):
    result = command(*words, "--format", "jsonl")
    assert result.code == 0, result.err
    return [row for row in map(json.loads, result.lines) if wanted.items() <= row.items()]


def assert_refused(result, complaint):
    assert (result.code, result.out) == (2, "") and complaint in result.err, result.err


def test_a_team_is_made_changed_and_archived(site, operator):
    name = "r&d 100% é?"
    made = operator("teams", "create", name, "--budget", "19.99", "--weight", 2, "--models", "m", "free")
    (secret,) = made.lines
    assert get(site.url, "/team", secret).json()["team"]["name"] == name
    assert_refused(operator("teams", "create", name), "never used again")

    def team():
        (row,) = rows_of(operator, "teams", team=name)
        return (
            row["status"],
            row["budget"],
            row["tokens_per_month"],
            *map(row["settings"].get, ("weight", "models")),
        )

    assert team() == ("active", 19.99, None, 2, ["m", "free"])
    assert operator("teams", "set", name, "--tokens-per-month", 5000, "--budget", 0).code == 0
    assert team() == ("spent", 0, 5000, 2, ["m", "free"])
    assert (
        operator("teams", "set", name, "--budget", "none", "--weight", "none", "--models", "none").code == 0
    )
    assert team() == ("active", None, 5000, 1, None)
    assert operator("teams", "archive", name).code == 0
    assert team()[0] == "archived" and get(site.url, "/team", secret).status_code == 401


def test_a_gateways_variable_is_not_taken_for_a_teams_limit(operator):
    assert operator("teams", "create", "unlimited", TAILRACE_MAX_CONCURRENT_REQUESTS="3").code == 0
    assert rows_of(operator, "teams", team="unlimited")[0]["settings"]["max_concurrent_requests"] is None


def test_keys_are_added_listed_and_revoked(site, operator):
    (first,) = operator("teams", "create", "rotating").lines
    (second,) = operator("teams", "add-key", "rotating", "--expires", "30d").lines
    (key,) = get(site.url, "/team", second).json()["api_keys"][1:]
    assert key["expires_at"] - key["created_at"] == pytest.approx(30 * 86_400, abs=1)
    table = operator("teams", "keys", "rotating").out
    assert key["id"] in table and first not in table and second not in table
    (lasting,) = rows_of(operator, "teams", "keys", "rotating", expires=None)
    assert operator("teams", "revoke", "rotating", lasting["id"]).code == 0
    assert [get(site.url, "/team", secret).status_code for secret in (first, second)] == [401, 200]


def test_a_bill_adds_up_and_keeps_names_as_text(site, operator, tmp_path):
    (secret,) = operator("teams", "create", "=1+1").lines
    with openai_client(site.url, secret) as sdk:
        usage = sdk.completions.create(**completion(user="@ann\x1b[2J")).usage
        sdk.completions.create(**completion(model="free"))
    wait_for(lambda: len(rows_of(operator, "teams", "bill", team="=1+1")) == 2, interval=0.1)

    result = operator("teams", "bill", "-o", tmp_path / "bill.csv", "--api-key", secret)
    free, priced = csv.DictReader((tmp_path / "bill.csv").read_text().splitlines())
    assert (free["team"], free["model"], free["unpriced"], priced["unpriced"]) == ("'=1+1", "free", "1", "0")
    assert float(priced["cost"]) == pytest.approx(usage.prompt_tokens * 0.001 + 0.05)
    assert "leaves out 1 request whose model had no price" in result.err
    for words in (["teams", "bill", "--by", "user"], ["requests", "--team", "=1+1"]):
        assert "@ann\\u001b[2J" in operator(*words).out
        assert "'=1+1,'@ann" in operator(*words, "--format", "csv").out
    past = operator("teams", "bill", "--month", "2020-12")
    assert (len(past.lines), past.err) == (1, "0 requests in 2020-12 (UTC) cost $0.00.\n")


def test_requests_are_listed_across_pages_and_filtered(site, operator, monkeypatch):
    monkeypatch.setattr(requests, "PAGE_SIZE", 2)
    team = Team(site)
    ids = [team.sdk.completions.create(**completion(user=f"u{n % 2}")).id for n in range(5)][::-1]
    team.rows(5, status="completed")

    def listed(*words):
        return [row["id"] for row in rows_of(operator, "requests", "--team", team.name, *words)]

    assert listed() == listed("--since", "1h", "--status", "failed", "completed", "--model", "m") == ids
    assert (listed("--limit", 3), listed("--user", "u1")) == (ids[:3], ids[1::2])
    assert listed("--until", "1h") == listed("--status", "running") == []
    table = operator("requests", "--team", team.name, "--limit", 4, TAILRACE_MODEL="m")
    assert [line.split()[1] for line in table.lines] == ["id", *ids[:4]]
    assert table.err == f"4 requests --team {team.name} --model m; raise --limit for older ones.\n"


def test_a_running_request_is_cancelled(site, operator):
    team = Team(site)
    with team.sdk.completions.create(**completion(1000, step_ms=50, stream=True)):
        team.rows()
        request_id = rows_of(operator, "requests", "--team", team.name)[0]["id"]
        assert operator("requests", "cancel", request_id).out.startswith(f"{request_id} is cancel")
        assert team.rows(status="cancelled")[0]["id"] == request_id


def test_a_teams_key_shows_that_team_and_changes_nothing(site, cli):
    team, other = Team(site), Team(site)
    for one in (team, other):
        one.sdk.completions.create(**completion())
        one.rows(status="completed")
    member = partial(cli, TAILRACE_URL=site.url, TAILRACE_API_KEY=team.key)
    for words in (["teams"], ["teams", "bill"], ["requests"]):
        assert [row["team"] for row in rows_of(member, *words)] == [team.name]
    assert [row["id"] for row in rows_of(member, "teams", "keys", team.name)] == [team.account.api_key.id]
    assert_refused(member("teams", "keys", other.name), "not one of the team")
    assert_refused(member("requests", "--team", other.name), "only its own")
    assert_refused(member("teams", "set", team.name, "--budget", "none"), "--admin-key")


@pytest.mark.parametrize("words", ["teams", "teams bill --format csv", "teams create x", "requests"])
def test_a_wrong_key_and_a_gateway_that_is_down_are_named(operator, words):
    command, *rest = words.split()
    assert_refused(operator(command, *rest, "--admin-key", "wrong"), "401: The API key is not valid")
    # An option also counts before the action's name.
    url = f"http://127.0.0.1:{free_port()}"
    assert_refused(operator(command, "--url", url, *rest), f"Cannot use the gateway at {url}")


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("teams create never --budget 0.001", "--budget: '0.001' is not"),
        ("teams create never --tokens-per-month lots", "--tokens-per-month: Input should be"),
        ("teams set filed", "Name something to change"),
        ("teams set filed --weight 2", "comes from the keys file"),
        ("teams archive a/b", "There is no project"),
        ("teams revoke filed ..", "is not a name or an id"),
        ("teams add-key filed --expires 30", "--expires: '30' is not a duration"),
        ("teams bill --month 2027-13", "is not a month"),
        ("teams bill -o bill.parquet", "writes no Parquet"),
        ("requests --since 1h --until 2h", "--since must be earlier"),
        ("requests --user \udcff", "not UTF-8"),
        ("requests cancel nothing", "There is no request"),
    ],
)
def test_bad_input_is_named(operator, words, complaint):
    assert_refused(operator(*words.split()), complaint)
    assert rows_of(operator, "teams", team="never") == []


def test_up_refuses_a_bad_prices_file_before_it_starts_anything(cli, tmp_path):
    (file := tmp_path / "prices.toml").write_text("[m]\ninput = -1")
    result = cli("up", "--prices-file", file, "--data-dir", tmp_path / "data")
    assert_refused(result, f"tailrace up: {file}: m.input")
    assert not (tmp_path / "data").exists()


def test_the_example_prices_the_default_model():
    assert read_prices(ROOT / "examples/prices.toml").keys() == {EngineSettings().model}
