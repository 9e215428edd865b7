"""The OpenAPI document describes what the gateway does, and no request made from it causes a 5xx."""

import re
import subprocess
import sys

import pytest
from jsonschema import Draft202012Validator

from tests.harness import wait_for
from tests.integration.api.helpers import APIS, CHAT_TIDE, CLAUDE_TIDE, THINK_SAY_CALL, body_for, sent, sse
from tests.integration.api.test_requests import CASES

# Left to chance, hardly a request would name the model, and each that did would fill the context.
HOOKS = """
import schemathesis

@schemathesis.hook
def before_call(context, case, kwargs):
    if isinstance(case.body, dict):
        case.body |= {"model": "m", "engine_options": {"text": "At dawn."}}
        if case.body.get("ignore_eos") or case.body.get("min_tokens"):
            case.body |= dict.fromkeys(["max_tokens", "max_completion_tokens", "max_output_tokens"], 8)
"""


@pytest.fixture(scope="module")
def document(http):
    return http.get("/openapi.json").json()


def check(document, value, part, kind="application/json"):
    Draft202012Validator(part["content"][kind]["schema"] | {"components": document["components"]}).validate(
        value
    )


def test_good_requests_fit_the_document(document):
    for case in CASES:
        if case["expect_status"] == 200:
            check(document, case["body"], document["paths"][case["path"]]["post"]["requestBody"])


@pytest.mark.parametrize("path", APIS)
def test_answers_and_errors_fit_the_document(document, http, path):
    answers = document["paths"][path]["post"]["responses"]
    tools = [CLAUDE_TIDE if path == "/v1/messages" else CHAT_TIDE]
    logprobs = {"logprobs": 1} if path == "/v1/completions" else {"logprobs": True, "top_logprobs": 1}
    body = body_for(path, 99, tools=tools, engine_options={"text": THINK_SAY_CALL}, **logprobs)
    check(document, http.post(path, json=body).json(), answers["200"])
    check(document, http.post(path, json={}).json(), answers["4XX"])


@pytest.mark.parametrize("path", APIS)
@pytest.mark.parametrize("fail_after", [None, 30])
def test_stream_events_fit_the_document(document, http, path, fail_after):
    answer = document["paths"][path]["post"]["responses"]["200"]
    tools = [CLAUDE_TIDE if path == "/v1/messages" else CHAT_TIDE]
    options = {"text": THINK_SAY_CALL, "fail_after": fail_after, "step_ms": 1}
    logprobs = {"logprobs": 1} if path == "/v1/completions" else {"logprobs": True, "top_logprobs": 1}
    body = body_for(path, 99, tools=tools, engine_options=options, stream=True, **logprobs)
    with http.stream("POST", path, json=body | {"stream_options": {"include_usage": True}}) as response:
        events = [event.json for event in sse(response) if event.data != "[DONE]"]
    assert len(events) > 10 and ("engine failed" in str(events[-1])) == bool(fail_after)
    for event in events:
        check(document, event, answer, "text/event-stream")


@pytest.mark.parametrize(
    ("path", "schema"), [("/v1/chat/completions", "ChatRequest"), ("/v1/completions", "CompletionRequest")]
)
def test_a_default_or_a_null_changes_nothing(document, http, stack, path, schema):
    fields = document["components"]["schemas"][schema]["properties"]
    defaults = {name: field["default"] for name, field in fields.items() if "default" in field}
    assert (defaults["n"], defaults["stream"], defaults["temperature"]) == (1, False, 1)
    jobs = []
    for extra in ({}, defaults, dict.fromkeys(defaults)):
        body = extra | body_for(path)
        check(document, body, document["paths"][path]["post"]["requestBody"])
        jobs.append(sent(stack, http, http.post(path, json=body).json()["id"]))
    assert jobs[0] == jobs[1] == jobs[2]


def test_the_viewer_shows_every_route_and_loads_only_from_the_gateway(document, stack, browser):
    browser.get(f"{stack.url}/docs")
    routes = wait_for(lambda: browser.find_elements("css selector", ".opblock-summary-path"))
    assert {route.get_attribute("data-path") for route in routes} == set(document["paths"])
    routes[0].click()
    wait_for(lambda: "messages" in browser.find_element("css selector", ".opblock.is-open").text)
    assert browser.find_elements("css selector", "button.authorize")
    loaded = browser.execute_script("return performance.getEntriesByType('resource').map(one => one.name)")
    assert loaded and all(address.startswith(f"{stack.url}/") for address in loaded)
    assert [line for line in browser.get_log("browser") if line["level"] == "SEVERE"] == []


def test_schemathesis_finds_no_server_error(stack, tmp_path):
    (tmp_path / "hooks.py").write_text(HOOKS)
    (tmp_path / "schemathesis.toml").write_text('hooks = "hooks.py"')
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    options = "--seed 1 --max-examples 4 --no-shrink --phases fuzzing --suppress-health-check all"
    options += f" --checks {checks}"
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{stack.url}/openapi.json", *options.split()]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-2000:]
    assert re.search(r"\d+ generated, \d+ passed", result.stdout), result.stdout
