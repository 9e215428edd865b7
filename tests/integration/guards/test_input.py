"""Input rules, which run before anything is written."""

import base64
import json

import pytest

from tests.harness.calls import CHAT, chat
from tests.integration.api.helpers import APIS, body_for, openai_client, sent
from tests.integration.dispatch.batches import ended, finished, line, results, submit

CARD = "5555 5555 5555 " + "4444"
FILE = base64.b64encode(f"In a file: {CARD}".encode()).decode()
TOOL = {"name": "pay", "description": f"Such as {CARD}"}
BODIES = {
    CHAT: {
        "tools": [{"type": "function", "function": TOOL}],
        "messages": [
            {"role": "system", "content": CARD},
            {
                "role": "user",
                "content": [{"type": "file", "file": {"file_data": f"data:text/plain;base64,{FILE}"}}],
            },
            {
                "role": "assistant",
                "tool_calls": [
                    {"id": "1", "function": {"name": "pay", "arguments": f'{{"id": "\\u0035{CARD[1:]}"}}'}}
                ],
            },
            {"role": "tool", "tool_call_id": "1", "content": CARD},
        ],
    },
    "/v1/completions": {"prompt": [" or ".join([CARD] * 5)]},
    "/v1/responses": {
        "instructions": CARD,
        "tools": [{"type": "function", **TOOL}],
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": CARD}]},
            {"type": "function_call", "call_id": "1", "name": "pay", "arguments": json.dumps({"n": CARD})},
            {"type": "function_call_output", "call_id": "1", "output": CARD},
        ],
    },
    "/v1/messages": {
        "system": [{"type": "text", "text": CARD}],
        "tools": [TOOL | {"input_schema": {"type": "object"}}],
        "messages": [
            {"role": "user", "content": [{"type": "document", "source": {"type": "base64", "data": FILE}}]},
            {
                "role": "assistant",
                "content": [
                    {
                        "type": "tool_use",
                        "id": "1",
                        "name": "pay",
                        "input": {"id": int(CARD.replace(" ", ""))},
                    }
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": CARD}]},
        ],
    },
}


@pytest.mark.parametrize("path", APIS)
def test_every_text_is_redacted_before_kafka(guarded, as_team, path):
    http = as_team("input")
    stream_id = http.post(path, json=body_for(path, **BODIES[path])).raise_for_status().json()["id"]
    job = sent(guarded, http, stream_id)
    assert job["prompt"].count("[sent-card]") == 5 and "5555" not in job["prompt"]
    assert guarded.metrics_record(stream_id)["guard_hits"] == {"sent-card": 5}


def test_token_ids_are_checked_too(guarded, as_team):
    http = as_team("input")
    tokens = http.post("/tokenize", json={"model": "m", "prompt": f"It is {CARD}."}).json()["tokens"]
    answer = http.post("/v1/completions", json=body_for("/v1/completions", prompt=tokens)).json()
    assert sent(guarded, http, answer["id"])["prompt"] == "It is [sent-card]."


@pytest.mark.parametrize("path", APIS)
def test_a_block_is_a_400_that_does_not_quote_the_match(guarded, as_team, path):
    text = "About Projekt Reiher"
    field, value = next(iter(APIS[path][0].items()))
    fields = {field: text if isinstance(value, str) else [{"role": "user", "content": text}]}
    before = len(guarded.values("requests"))
    refusal = as_team("input").post(path, json=body_for(path, **fields))
    assert refusal.status_code == 400 and "'codename'" in refusal.text and "Reiher" not in refusal.text
    assert path == "/v1/messages" or refusal.json()["error"]["code"] == "content_filter"
    assert not any(value.get("type") == "generate" for value in guarded.values("requests")[before:])


def test_the_database_gets_only_redacted_input(guarded):
    with openai_client(guarded.url, "input") as sdk:
        for background in (False, True):
            response = sdk.responses.create(
                model="m", input=CARD, instructions=CARD, background=background, max_output_tokens=4
            )
            assert finished(sdk, response).instructions == "[sent-card]"
            (item,) = sdk.responses.input_items.list(response.id)
            assert item.content[0].text == "[sent-card]"
            assert guarded.metrics_record(response.id)["guard_hits"] == {"sent-card": 2}


def test_a_dispatcher_checks_each_line(guarded, as_team):
    with openai_client(guarded.url, "input") as sdk:
        batch = ended(sdk, submit(sdk, [line("a", body=chat(CARD)), line("b", body=chat("Projekt Reiher"))]))
        passed, blocked = results(sdk, batch.output_file_id)["a"], results(sdk, batch.error_file_id)["b"]
    assert "[sent-card]" in sent(guarded, as_team("input"), passed["response"]["request_id"])["prompt"]
    assert blocked["response"]["body"]["error"]["code"] == "content_filter"


@pytest.mark.parametrize("path", APIS)
@pytest.mark.parametrize(
    "value", [None, 7, [[], {}], [[-1]], [{"type": [], "content": {"data": 1}}], {"a": [None]}]
)
def test_a_bad_body_is_still_a_400(as_team, path, value):
    field = next(iter(APIS[path][0]))
    assert as_team("input").post(path, json=body_for(path, **{field: value})).status_code == 400
