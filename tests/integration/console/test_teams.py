"""The pages about usage, the queue, requests and teams, as an operator and as a team."""

import json
from urllib.parse import quote

import httpx
import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.select import Select

from tests.harness import Stack, wait_for
from tests.integration.api.helpers import openai_client
from tests.integration.console.support import chat_body, running
from tests.integration.dispatch.batches import endless_line, jsonl, line, submit
from tests.integration.teams.support import ADMIN_KEY, Team, get, post, start_batch, start_site

MARKUP = "<b>x"


@pytest.fixture(scope="module")
def site(broker, script_model, tmp_path_factory):
    with Stack(broker, tmp_path_factory.mktemp("pages"), "--lanes", 1) as stack:
        yield start_site(stack, script_model, gateways=2)


@pytest.fixture(scope="module")
def marked(site):
    """A team's key. On the second gateway it ran 21 batch lines, a completion, a failure and two refusals."""
    site.admin.projects.create(name=MARKUP)
    key = post(site.url, f"/v1/organization/projects/{quote(MARKUP)}/service_accounts", name=MARKUP)
    key, url = key.json()["api_key"]["value"], site.gateways[1].url
    with openai_client(url, key) as sdk:
        start_batch(sdk, 21, max_tokens=2, engine_options={"step_ms": 0})
    post(url, "/v1/completions", key, model="m", prompt="Hi", max_tokens=5, user=MARKUP)
    post(url, "/v1/completions", key, model="m", prompt="Hi", engine_options={"fail_after": 3})
    post(url, "/v1/completions", key, model="absent", prompt="Hi")
    post(url, "/v1/completions", key, model="m", prompt="Hi", max_tokens=-1)
    for size in range(1, 9):
        post(
            url,
            "/v1/completions",
            "sk-filed",
            model="free",
            prompt="Hi",
            max_tokens=size,
            user="u" * 30 * size,
        )
    wait_for(lambda: sum(one["requests"] for one in get(url, "/admin/usage").json()["data"]) >= 31)
    wait_for(lambda: len(get(url, "/team/requests", key).json()["data"]) == 25)
    return key


def visit(page, site, key, tab):
    page.emulate(1280, 800, "light")
    page.open(site.url, key).find(f"nav [value={tab}]").click()


def rows(page, table):
    script = "return [...arguments[0].rows].map((row) => [...row.cells].map((cell) => cell.textContent))"
    return page.browser.execute_script(script, page.find(f"#{table}"))


def press(page, name, row, agree=False):
    """Presses a button in the visible row that has this text or id."""
    path = f"//section[not(@hidden)]//tr[contains(., '{row}') or @data-id='{row}']//button[.='{name}']"
    wait_for(lambda: page.browser.find_elements("xpath", path), f"{name} for {row}")[0].click()
    if agree:
        page.browser.switch_to.alert.accept()


def choose(page, selector, text):
    Select(page.find(selector)).select_by_visible_text(text)


def check_looks(page, name):
    page.picture(name)
    wide = "return arguments[0].filter((node) => node.scrollWidth > node.clientWidth)"
    assert (
        page.browser.execute_script(wide, page.browser.find_elements("css selector", "html, .scroll")) == []
    )
    assert "x" not in [text[:1] for text in page.texts("b")]


def test_usage_is_charted_for_all_teams_or_for_one(page, site, marked):
    (total,) = get(site.url, "/team/usage", marked).json()["data"]
    visit(page, site, ADMIN_KEY, "usage")
    page.wait("#usage-rows", "filed")
    assert not page.find("#ask").is_displayed() and not page.find("nav [value=playground]").is_displayed()
    own = next(row for row in rows(page, "usage-rows") if row[0] == MARKUP)
    assert own[1:4] == ["23", "1", str(total["prompt_tokens"])]
    assert float(own[-1][1:]) == pytest.approx(total["cost"], abs=0.005)
    check_looks(page, "operator-usage")
    choose(page, "#usage-range", "Last 7 days (UTC)")
    choose(page, "#usage-measure", "Requests")
    page.wait("#chart title", "request")
    bars = [tip.rpartition(": ")[2] for tip in page.texts("#chart title") if tip.startswith(MARKUP)]
    assert sum(int(bar.split()[0]) for bar in bars) == 23
    choose(page, "#usage-range", "Last hour")
    choose(page, "#usage-measure", "Cost")
    page.wait("#chart title", "$")
    check_looks(page, "operator-cost")
    choose(page, "#usage-measure", "Tokens")
    choose(page, "#usage-group", "User")
    page.wait("#chart title", "3 others")
    check_looks(page, "operator-users")
    choose(page, "#usage-group", "Team")
    page.use_key(marked)
    wait_for(lambda: [row[0] for row in rows(page, "usage-rows")] == [MARKUP])
    check_looks(page, "team-usage")


def test_this_key_counts_batches_and_other_gateways(page, site, marked):
    (total,) = get(site.url, "/team/usage", marked).json()["data"]
    visit(page, site, marked, "playground")
    page.wait("#usage-facts", f"23 requests, {total['prompt_tokens'] + total['completion_tokens']} tokens")
    check_looks(page, "team-playground")


@pytest.mark.parametrize("role", ["operator", "team"])
def test_a_failed_request_is_found_without_its_id(page, site, marked, role):
    def wait_for_rows(count):
        wait_for(lambda: len(rows(page, "request-rows")) == count, f"{count} rows")

    visit(page, site, ADMIN_KEY if role == "operator" else marked, "requests")
    if role == "operator":
        page.find("[name=team]").send_keys(MARKUP, Keys.ENTER)
    wait_for(page.find("#older").is_enabled, "the first page")
    check_looks(page, f"{role}-requests")
    page.find("#older").click()
    wait_for_rows(5)
    assert not page.find("#older").is_enabled()
    page.find("#newer").click()
    wait_for_rows(20)
    choose(page, "[name=status]", "failed or refused")
    wait_for_rows(3)
    errors = "".join(row[4] for row in rows(page, "request-rows"))
    assert "model_not_found" in errors and "max_tokens" in errors and "engine_error" in errors
    assert page.texts("#request-rows button") == ["Inspect"]
    press(page, "Inspect", "engine_error")
    page.wait("#state", "failed")
    check_looks(page, f"{role}-inspect")
    page.find("#unfilter").click()
    page.find("[name=user]").send_keys(MARKUP, Keys.ENTER)
    wait_for_rows(1)
    page.browser.execute_script("arguments[0].value = '2001-01-01T00:00'", page.find("[name=until]"))
    page.find("[name=model]").send_keys("m", Keys.ENTER)
    page.wait("#requests [data-note]", "No request matches")


@pytest.mark.parametrize("role", ["operator", "team"])
def test_streams_and_batches_are_cancelled(page, site, role):
    team = Team(site, max_concurrent_requests=1)
    headers = {"Authorization": f"Bearer {team.key}"}
    with httpx.Client(base_url=site.url, headers=headers) as http, running(http) as stream_id:
        team.rows(status="running")
        visit(page, site, ADMIN_KEY if role == "operator" else team.key, "requests")
        press(page, "Cancel", stream_id, agree=True)
        assert team.rows(status="cancelled")[0]["id"] == stream_id
    batch = submit(team.sdk, [endless_line(name) for name in "abc"])
    page.find("nav [value=queue]").click()
    page.wait("#waiting-rows", "The team's own limits hold it back.")
    check_looks(page, f"{role}-queue")
    press(page, "Cancel", batch.id, agree=True)
    wait_for(lambda: team.sdk.batches.retrieve(batch.id).status == "cancelled")


def test_a_team_is_made_limited_given_a_key_and_archived(page, site, marked):
    name = "<b>x & #y?"
    visit(page, site, ADMIN_KEY, "teams")
    page.find("#team-name").send_keys("filed", Keys.ENTER)
    page.wait("#teams [data-problem]", "never used again")
    page.find("#team-name").clear()
    page.find("#team-name").send_keys(name, Keys.ENTER)
    page.wait("#team-title", name)
    for field, value in {"cost": "19.99", "requests_per_minute": "60", "models": "m, free"}.items():
        page.find(f"[name={field}]").send_keys(value)
    page.find("#key-name").send_keys("app", Keys.ENTER)
    page.wait("#key-rows", "app")
    page.find("#save-team button").click()
    page.wait("#team-rows", "$0.00 of $19.99")
    wait_for(lambda: not page.texts("[aria-busy]"), "the form to be saved")
    check_looks(page, "operator-teams")
    (secret,) = page.texts("#secret-value")
    settings = get(site.url, "/team", secret).json()["team"]["settings"]
    assert (settings["requests_per_minute"], settings["models"]) == (60, ["m", "free"])
    page.find("#secret-done").click()
    assert secret not in page.browser.page_source
    page.find("[name=cost]").clear()
    page.find("#save-team button").click()
    wait_for(lambda: get(site.url, "/team", secret).json()["team"]["budget"]["cost"] is None)
    press(page, "Revoke", "app", agree=True)
    page.wait("#team-note", "no keys")
    assert get(site.url, "/team", secret).status_code == 401
    page.find("#archive").click()
    page.browser.switch_to.alert.accept()
    page.wait("#team-rows", "archived")
    press(page, "Open", "thrifty")
    page.wait("#team-note", "keys file")
    assert page.find("[name=cost]").is_enabled() and not page.find("[name=weight]").is_enabled()
    page.find("nav [value=cluster]").click()
    assert page.find("#members").is_displayed()
    check_looks(page, "operator-cluster")


def test_a_team_only_reads_its_own_settings(page, site, marked):
    visit(page, site, ADMIN_KEY, "teams")
    page.wait("#team-rows", "thrifty")
    page.use_key(marked)
    page.wait("#key-rows", MARKUP)
    assert "thrifty" not in page.browser.page_source
    controls = page.browser.find_elements("css selector", "#teams :is(button, input:enabled)")
    assert not any(control.is_displayed() for control in controls)
    check_looks(page, "team-teams")


def test_a_batch_is_uploaded_and_its_cancelled_lines_are_not_called_failed(page, site, marked, tmp_path):
    def upload(content):
        (tmp_path / "lines.jsonl").write_bytes(content)
        page.find("#batch-file").send_keys(str(tmp_path / "lines.jsonl"))
        page.find("#upload button").click()

    team = Team(site)
    visit(page, site, team.key, "playground")
    page.wait("#queue-note", "None yet")
    upload(b"Not JSON")
    page.wait("#queue-problem", "The first line of lines.jsonl")
    upload(jsonl([line("a", url="/v1/absent")]))
    page.wait("#queue-problem", "endpoint")
    assert team.sdk.files.list().data == []
    upload(jsonl([line("a"), line("b", max_tokens=-1), endless_line("c")]))
    page.wait("#batches", "2 of 3")
    press(page, "Cancel", "in_progress")
    page.wait("#batches button", "OutputErrors")
    assert rows(page, "batches")[0][2] == "3 of 31 failed, 1 cancelled"
    check_looks(page, "team-batches")
    assert get(site.url, "/console/batches", marked, id=team.sdk.batches.list().data[0].id).json() == {}


def test_a_pasted_error_without_a_stream_id_says_where_to_look(page, site):
    refusal = post(site.url, "/v1/chat/completions", "sk-filed", **chat_body("Hi", model="absent"))
    page.open(site.url, "sk-filed").inspect(json.dumps(refusal.json()))
    page.wait("#problem", "look for it under Requests")


@pytest.mark.parametrize("pause_s", [0, 0.3])
def test_send_works_straight_after_a_key_is_typed(page, site, pause_s):
    page.browser.get("about:blank")
    page.browser.get(site.url)
    page.wait("#health", "An API key is needed")
    page.fill(prompt="Hi", max_tokens="3")
    page.find("#key").send_keys("sk-filed")
    ActionChains(page.browser, duration=0).click_and_hold(page.find("#send")).pause(
        pause_s
    ).release().perform()
    page.wait("#state", "completed")
