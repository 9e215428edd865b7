"""The OpenAPI document describes what the gateway does, and no request made from it causes a 5xx."""

import re
import subprocess
import sys

import pytest
from jsonschema import Draft202012Validator

from tests.api.helpers import APIS, CHAT_TIDE, CLAUDE_TIDE, THINK_SAY_CALL, body_for
from tests.api.test_requests import CASES

# Left to chance, hardly a request would name the model, and each that did would fill the context.
HOOKS = """
import schemathesis

@schemathesis.hook
def before_call(context, case, kwargs):
    if isinstance(case.body, dict) and isinstance(case.body.get("model"), str):
        case.body |= {"model": "m", "engine_options": {"text": "At dawn."}}
        if case.body.get("ignore_eos") or case.body.get("min_tokens"):
            case.body |= dict.fromkeys(["max_tokens", "max_completion_tokens", "max_output_tokens"], 8)
"""


@pytest.fixture(scope="module")
def document(http):
    return http.get("/openapi.json").json()


def check(document, value, part):
    Draft202012Validator(
        part["content"]["application/json"]["schema"] | {"components": document["components"]}
    ).validate(value)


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


def test_the_docs_page_is_complete_and_needs_nothing_else(document, http):
    page = http.get("/docs").text
    assert all(f" {path}</code>" in page for path in document["paths"])
    links = set(re.findall(r'(?:href|src)="([^"]*)"', page))
    assert links - {f"#{name}" for name in re.findall(r' id="([^"]*)"', page)} == {"openapi.json"}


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
