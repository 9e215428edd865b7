"""The OpenAPI document describes what the gateway does, and no request made from it causes a 5xx."""

import json
import re
import subprocess
import sys

import pytest
from jsonschema import Draft202012Validator

from tailrace_gateway.http.middleware import PUBLIC
from tailrace_schemas.api.descriptions import BODY_FIELDS, QUERY_FIELDS
from tests.harness import wait_for
from tests.integration.api.helpers import APIS, CHAT_TIDE, CLAUDE_TIDE, THINK_SAY_CALL, body_for, sent, sse
from tests.integration.api.reference import examples, operations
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


def test_the_examples_work_as_offered(document, http):
    """The operator's are tried in `teams`, and those that need another kind of model in `kinds`."""
    bodies = examples(document, lambda group: not group.startswith(("Operator", "Embeddings")))
    line = {"custom_id": "a", "url": "/v1/chat/completions", "body": bodies["/v1/chat/completions"]}
    file = http.post("/v1/files", data={"purpose": "batch"}, files={"file": json.dumps(line).encode()})
    bodies["/v1/batches"] = bodies["/v1/batches"] | {"input_file_id": file.json()["id"]}
    bodies["/v1/responses/compact"] = bodies["/v1/responses/compact"] | {"model": "m"}
    conversation_id = http.post("/v1/conversations", json={}).json()["id"]
    assert set(APIS) < set(bodies)
    for path, body in bodies.items():
        check(document, body, document["paths"][path]["post"]["requestBody"])
        answer = http.post(path.replace("{id}", conversation_id), json=body)
        assert answer.status_code == 200, (path, answer.text)


def test_every_field_of_a_request_is_described(document):
    schemas, fields = document["components"]["schemas"], {}
    for one in operations(document).values():
        for content in one.get("requestBody", {}).get("content", {}).values():
            for reference in content["schema"].get("anyOf", [content["schema"]]):
                model = reference["$ref"].rpartition("/")[2]
                fields |= {(model, name): field for name, field in schemas[model]["properties"].items()}
    assert [name for name, field in fields.items() if not field.get("description")] == []
    assert set(BODY_FIELDS.values()) <= {field["description"] for field in fields.values()}
    assert fields["ModerationRequest", "truncation_side"]["description"] == "Not supported."


def test_query_parameters_are_plain_and_described(document):
    found = [
        (path, parameter)
        for (_, path), one in operations(document).items()
        for parameter in one.get("parameters", ())
        if parameter["in"] == "query"
    ]
    for path, parameter in found:
        schema = parameter["schema"]
        Draft202012Validator.check_schema(schema)
        assert parameter["description"] and "type" in schema and "$ref" not in str(schema), (path, parameter)
        assert "default" not in schema or Draft202012Validator(schema).is_valid(schema["default"])
    assert {parameter["name"] for _, parameter in found if parameter["required"]} == {"start_time"}
    assert set(QUERY_FIELDS.values()) <= {parameter["description"] for _, parameter in found}


def test_each_route_has_a_group_real_statuses_and_its_kind_of_key(document):
    routes = operations(document)
    assert {tag for one in routes.values() for tag in one["tags"]} == {
        tag["name"] for tag in document["tags"]
    }
    assert routes["post", "/v1/messages/batches"]["tags"] == ["Batches"]
    for (_, path), one in routes.items():
        assert all(status.isdigit() for status in one["responses"]), path
        is_operators = path.startswith(("/admin/", "/v1/organization/"))
        assert one["tags"][0].startswith("Operator") == is_operators, path
        assert one.get("security") == ([{"admin": []}] if is_operators else [] if path in PUBLIC else None)


@pytest.mark.parametrize("path", APIS)
def test_answers_and_errors_fit_the_document(document, http, path):
    answers = document["paths"][path]["post"]["responses"]
    tools = [CLAUDE_TIDE if path == "/v1/messages" else CHAT_TIDE]
    logprobs = {"logprobs": 1} if path == "/v1/completions" else {"logprobs": True, "top_logprobs": 1}
    body = body_for(path, 99, tools=tools, engine_options={"text": THINK_SAY_CALL}, **logprobs)
    check(document, http.post(path, json=body).json(), answers["200"])
    for status, bad in ((400, {}), (404, body | {"model": "unknown"})):
        refusal, name = http.post(path, json=bad), answers[str(status)]["$ref"].rpartition("/")[2]
        assert refusal.status_code == status
        check(document, refusal.json(), document["components"]["responses"][name])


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
    wait_for(lambda: browser.find_elements("css selector", ".try-out__btn"))[0].click()
    wait_for(lambda: browser.find_elements("css selector", ".execute"))[0].click()
    status = ".live-responses-table tbody .response-col_status"
    assert wait_for(lambda: browser.find_elements("css selector", status))[0].text == "200"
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
