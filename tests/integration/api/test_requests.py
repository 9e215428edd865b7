"""What reaches the engine, and what is refused before it could."""

import json
import random
import re
import socket
from pathlib import Path

import pytest

from tests.harness.models import SCRIPT_CONTEXT
from tests.integration.api.helpers import APIS, ASK, CHAT_TIDE, CLAUDE_TIDE, FLAT_TIDE, PORT, body_for, sse

CHAT, COMPLETIONS, RESPONSES, MESSAGES = APIS
CASES = [json.loads(line) for line in Path(__file__).with_name("requests.jsonl").read_text().splitlines()]
MOON = {"type": "function", "function": {"name": "moon"}}


def tool_with(schema, **fields):
    return [{"type": "function", "function": {"name": "tide", "parameters": schema, **fields}}]


def json_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


def user(content):
    return [{"role": "user", "content": content}]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_requests_as_clients_send_them(http, case):
    response = http.post(
        case["path"], json=case["body"] | {"model": "m", "engine_options": {"text": "At dawn."}}
    )
    assert response.status_code == case["expect_status"], response.text
    if "expect_param" in case:
        assert re.split(r"[.\[]", response.json()["error"]["param"])[0] == case["expect_param"]
    elif case["body"].get("stream"):
        assert list(sse(response))[-1].name in ("response.completed", "message_stop")
    else:
        assert "At dawn" in response.text


@pytest.mark.parametrize("path", APIS)
def test_sampling_options_reach_the_engine(http, job, path):
    sampling = {
        "temperature": 0.5,
        "top_p": 0.9,
        "top_k": 40,
        "min_p": 0.05,
        "presence_penalty": 0.25,
        "frequency_penalty": -0.5,
        "repetition_penalty": 1.1,
        "seed": 2**63 - 1,
        "logit_bias": {"40": -100},
        "allowed_token_ids": [40, 41],
        "bad_words": ["low"],
        "min_tokens": 2,
        "stop_token_ids": [41],
        "ignore_eos": True,
    }
    others = {"engine_options": {"mine": [None, {"a": 1.5}]}, "priority": -3, "cache_salt": "../salt"}
    got = job(http.post(path, json=body_for(path, 4.0, **sampling, **others)).json()["id"])
    assert got["sampling"].items() >= (sampling | {"max_tokens": 4}).items()
    assert (got["engine_options"], got["priority"]) == (others["engine_options"], -3)
    assert got["cache_salt"].isalnum()
    assert got.get("constraint") is None


@pytest.mark.parametrize("limit", [None, 10**12])
def test_an_answer_may_fill_the_context(http, job, limit):
    answer = http.post(CHAT, json=body_for(CHAT, limit, engine_options={"text": "a"})).json()
    assert job(answer["id"])["sampling"]["max_tokens"] == SCRIPT_CONTEXT - answer["usage"]["prompt_tokens"]


def test_a_resumable_request_of_many_choices_has_a_limit_on_its_tokens(http, job):
    def post(max_tokens):
        body = body_for("/v1/completions", max_tokens, n=128, engine_options={"text": "a"})
        return http.post("/v1/completions", json=body | {"prompt": ["a"] * 8}, headers=resumable)

    resumable = {"Tailrace-Resumable": "true"}
    refusal = post(8000)
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "max_tokens")
    assert "Lower `max_tokens` to 1024" in refusal.text
    assert job(post(1024).json()["id"])["sampling"]["max_tokens"] == 1024
    body = body_for(CHAT, None, n=128, engine_options={"text": "a"})
    answer = http.post(CHAT, json=body, headers=resumable).json()
    assert job(answer["id"])["sampling"]["max_tokens"] == 8192


ALLOWED = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [MOON]}}
BOTH = [CHAT_TIDE, MOON]
FORCED = {"tools": ["tide"], "require_call": True}


@pytest.mark.parametrize(
    ("path", "fields", "expected"),
    [
        (CHAT, {"tools": BOTH}, None),
        (CHAT, {"tools": tool_with(PORT, strict=True), "tool_choice": "none"}, None),
        (CHAT, {"tools": tool_with(PORT, strict=True)}, {"tools": ["tide"], "require_call": False}),
        (
            CHAT,
            {"tools": BOTH, "tool_choice": "required"},
            {"tools": ["tide", "moon"], "parallel_calls": True},
        ),
        (CHAT, {"tools": BOTH, "tool_choice": MOON}, {"tools": ["moon"], "parallel_calls": False}),
        (CHAT, {"tools": BOTH, "tool_choice": ALLOWED}, {"tools": ["moon"], "require_call": False}),
        (CHAT, {"response_format": {"type": "json_object"}}, {"json_schema": {"type": "object"}}),
        (CHAT, {"tools": [CHAT_TIDE], **json_format(PORT)}, {"json_schema": PORT, "tools": ["tide"]}),
        (
            CHAT,
            {"guided_json": json.dumps(PORT), "thinking": False},
            {"json_schema": PORT, "may_reason": False},
        ),
        (
            CHAT,
            {"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}},
            {"json_schema": {"type": "object"}},
        ),
        (CHAT, {"structured_outputs": {"choice": ["a", "b"]}}, {"choice": ["a", "b"], "chat": True}),
        (COMPLETIONS, {"guided_regex": r"\p{L}+"}, {"regex": r"\p{L}+", "chat": False}),
        (RESPONSES, {"tools": [FLAT_TIDE], "tool_choice": "required"}, FORCED),
        (RESPONSES, {"text": {"format": {"type": "json_schema", "schema": PORT}}}, {"json_schema": PORT}),
        (MESSAGES, {"tools": [CLAUDE_TIDE], "tool_choice": {"type": "any"}}, FORCED),
        (
            MESSAGES,
            {"output_config": {"format": {"type": "json_schema", "schema": PORT}}},
            {"json_schema": PORT},
        ),
    ],
)
def test_only_what_must_be_enforced_becomes_a_constraint(http, job, path, fields, expected):
    constraint = job(http.post(path, json=body_for(path, **fields)).json()["id"]).get("constraint")
    if expected is None:
        assert constraint is None
    else:
        constraint["tools"] = [tool["name"] for tool in constraint["tools"]]
        assert {key: constraint[key] for key in expected} == expected


SCHEMA = "response_format.json_schema.schema"
PARAMETERS = "tools[0].function.parameters"
REFUSED = [
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": [{"role": "pilot", "content": "x"}]}, "messages[0].role"),
    (CHAT, {"messages": user(None)}, "messages[0].content"),
    (CHAT, {"messages": user([{"type": "text", "text": 4}])}, "messages[0].content[0].text"),
    (CHAT, {"messages": user([{"type": "image_url", "image_url": {"url": "x"}}])}, "messages[0].content[0]"),
    (CHAT, {"messages": user([{"type": "input_audio", "input_audio": {}}])}, "messages[0].content[0]"),
    (CHAT, {"messages": user("tide " * SCRIPT_CONTEXT)}, "messages"),
    (CHAT, {"n": 129}, "n"),
    (CHAT, {"n": True}, "n"),
    (CHAT, {"seed": 2**70}, "seed"),
    (CHAT, {"temperature": -1}, "temperature"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs"),
    (CHAT, {"logit_bias": {"87654321": 1}}, "logit_bias"),
    (CHAT, {"stop_token_ids": [87654321]}, "stop_token_ids"),
    (CHAT, {"stop": ["a"] * 65}, "stop"),
    (CHAT, {"stop": ["a" * 1025]}, "stop[0]"),
    (CHAT, {"tools": [CHAT_TIDE] * 513}, "tools"),
    (CHAT, {"tools": [CHAT_TIDE] * 2}, "tools"),
    (CHAT, {"tools": [CHAT_TIDE], "tool_choice": ALLOWED}, "tool_choice"),
    (CHAT, {"tools": tool_with({"type": "objekt"})}, PARAMETERS),
    (CHAT, {"tools": tool_with({"$ref": "#/$defs/none"}, strict=True)}, PARAMETERS),
    (CHAT, json_format({"$defs": {"a": {"required": "a"}}}), SCHEMA),
    (CHAT, json_format({"properties": {"a": {"pattern": "("}}}), SCHEMA),
    (CHAT, json_format({"description": "a" * 300_000}), SCHEMA),
    (CHAT, {"guided_regex": "a", **json_format(PORT)}, "guided_regex"),
    (CHAT, {"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
    (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    (COMPLETIONS, {"logprobs": 21}, "logprobs"),
    (CHAT, {"return_weight_versions": True}, "return_weight_versions"),
    (CHAT, {"ec_transfer_params": {"a": 1}}, "ec_transfer_params"),
    (CHAT, {"tools": [CHAT_TIDE], "functions": [CHAT_TIDE["function"]]}, "functions"),
    (CHAT, {"messages": [{"role": "developer", "tools": [{}]}]}, "messages[0].tools[0].function"),
    (RESPONSES, {"return_token_ids": True}, "return_token_ids"),
    (CHAT, {"use_beam_search": True}, "use_beam_search"),
    (CHAT, {"prompt_logprobs": 0}, "prompt_logprobs"),
    (CHAT, {"modalities": ["text", "audio"]}, "modalities"),
    (CHAT, {"web_search_options": {}}, "web_search_options"),
    (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template"),
    (COMPLETIONS, {"prompt": ""}, "prompt"),
    (COMPLETIONS, {"prompt": [[40], []]}, "prompt"),
    (COMPLETIONS, {"prompt": [40, -1]}, "prompt[1]"),
    (COMPLETIONS, {"prompt": ["a"] * 9, "n": 128}, "n"),
    (COMPLETIONS, {"best_of": 2}, "best_of"),
    (COMPLETIONS, {"suffix": "end"}, "suffix"),
    (COMPLETIONS, {"echo": True, "prompt_logprobs": 0}, "prompt_logprobs"),
    (RESPONSES, {"input": []}, "input"),
    (RESPONSES, {"input": user([{"type": "input_image", "image_url": "x"}])}, "input[0].content[0]"),
    (RESPONSES, {"input": [{"type": "function_call", "name": "tide"}]}, "input[0].call_id"),
    (RESPONSES, {"input": "tide " * SCRIPT_CONTEXT}, "input"),
    (RESPONSES, {"tools": [FLAT_TIDE], "tool_choice": {"type": "function", "name": "moon"}}, "tool_choice"),
    (RESPONSES, {"tools": [FLAT_TIDE], "tool_choice": MOON}, "tool_choice"),
    (RESPONSES, {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
    (RESPONSES, {"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
    (RESPONSES, {"tools": [{"type": "mcp", "server_label": "harbour"}]}, "tools[0].server_label"),
    (RESPONSES, {"tools": [FLAT_TIDE, {"type": "mcp", "server_label": "harbour"}]}, "tools[1].server_label"),
    (RESPONSES, {"tools": [FLAT_TIDE, {"type": "file_search", "vector_store_ids": ["v"]}]}, "tools[1]"),
    (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools[0]"),
    (
        RESPONSES,
        {"input": [*ASK, {"type": "additional_tools", "tools": [{"type": "shell"}]}]},
        "input[1].tools[0]",
    ),
    (
        RESPONSES,
        {"input": [*ASK, {"type": "configuration_update", "tools": {"replace": []}}]},
        "input[1].tools",
    ),
    (RESPONSES, {"multi_agent": {"enabled": True}}, "multi_agent"),
    (CHAT, {"seed": 1.5}, "seed"),
    (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"name": "a", **PORT}}}, SCHEMA),
    (RESPONSES, {"prompt": {"id": "pmpt_1"}}, "prompt"),
    (RESPONSES, {"n": 2}, "n"),
]


@pytest.mark.parametrize(("path", "fields", "param"), REFUSED, ids=[row[2] for row in REFUSED])
def test_a_bad_request_is_refused_before_the_stream_opens(http, path, fields, param):
    response = http.post(path, json=body_for(path, stream=True, **fields))
    assert response.status_code == 400, response.text
    error = response.json()["error"]
    assert (error["type"], error["param"]) == ("invalid_request_error", param), error


def test_unsupported_options_may_have_their_neutral_values(http):
    neutral = {
        "best_of": 1,
        "length_penalty": 1.0,
        "use_beam_search": False,
        "modalities": ["text"],
        "audio": None,
    }
    assert http.post(CHAT, json=body_for(CHAT, **neutral)).status_code == 200


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"seed": 1, "stop_token_ids": [7], "allowed_token_ids": [8, 9], "top_k": 5, "n": 2}),
        (COMPLETIONS, {"prompt": [40, 41]}),
        (COMPLETIONS, {"prompt": [[40], [41]]}),
        (RESPONSES, {"max_tool_calls": 2}),
    ],
)
def test_an_integer_may_be_written_with_a_decimal_point(http, job, path, fields):
    body = body_for(path, **fields)
    plain, pointed = (
        http.post(path, json=one) for one in (body, json.loads(json.dumps(body), parse_int=float))
    )
    assert pointed.status_code == 200, pointed.text
    assert job(pointed.json()["id"]) == job(plain.json()["id"])


def test_schemas_of_every_draft_are_accepted(http):
    schema = {
        "$defs": {"a b": {"type": ["number", "null"], "minimum": 0, "exclusiveMinimum": True}},
        "properties": {"$ref": {"items": [{"$ref": "#/$defs/a%20b"}]}, "self": {"$ref": "#"}},
    }
    assert http.post(CHAT, json=body_for(CHAT, **json_format(schema))).status_code == 200


def test_a_remote_reference_is_refused_and_never_fetched(http):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json"
        assert http.post(CHAT, json=body_for(CHAT, **json_format({"$ref": url}))).status_code == 400
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize("path", APIS)
def test_an_unknown_model_is_a_404(http, path):
    response = http.post(path, json=body_for(path, model="no-such-model", stream=True))
    assert response.status_code == 404
    assert "no-such-model" in response.json()["error"]["message"]


ODD_VALUES = [
    "1" + "0" * 30,
    "-1" + "0" * 400,
    "1e999",
    "NaN",
    '"\\ud800"',
    '"\\u0000"',
    "[[]]",
    '{"\\u0000":-0.0}',
]


@pytest.mark.parametrize("path", APIS)
def test_odd_values_never_cause_a_500(http, path):
    places = ["model", "seed", "top_k", "stop", "user", "cache_salt", "priority", "tools", *APIS[path][0]]
    shapes = [{name: "@"} for name in places] + [
        {"engine_options": {"x": "@"}},
        {"guided_json": {"const": "@"}},
        {"chat_template_kwargs": {"x": "@"}},
        {"metadata": {"user_id": "@"}},
    ]
    for shape in shapes:
        for value in ODD_VALUES:
            content = json.dumps(body_for(path, 1, **shape)).replace('"@"', value)
            response = http.post(path, content=content, headers={"content-type": "application/json"})
            assert response.status_code < 500, (content, response.text)


def test_integers_beyond_64_bits_in_bounds_and_histories_are_accepted(http, job):
    tool = {"name": "tide", "input_schema": {"properties": {"port": {"maximum": 2**64 + 384}}}}
    called = {"type": "tool_use", "id": "a", "name": "tide", "input": {"port": 10**30 + 1}}
    turns = [*user("a"), {"role": "assistant", "content": [called]}, *user("b")]
    answer = http.post(MESSAGES, json=body_for(MESSAGES, tools=[tool], messages=turns))
    assert str(10**30 + 1) in job(answer.json()["id"])["prompt"]
    assert http.post(CHAT, json=body_for(CHAT, tools=tool_with(tool["input_schema"]))).status_code == 200
    assert http.post(CHAT, json=body_for(CHAT, **json_format({"const": 2**70}))).status_code == 400


def slots(value):
    """Every container in a JSON value, with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from slots(value[key])


def test_real_requests_with_swapped_parts_never_cause_a_500(http):
    """Unlike requests made from the schema, these get past validation often enough to reach the rest."""
    chance = random.Random(1)
    parts = [holder[key] for case in CASES for holder, key in slots(case["body"])]
    odd = [None, "", [], {}, 0, -1, 2**70, 1.5, True, "\0", [None], [{}], {"type": "function"}]
    statuses = set()
    for case in CASES * 12:
        body = json.loads(json.dumps(case["body"]))
        holder, key = chance.choice(list(slots(body)))
        holder[key] = chance.choice(chance.choice([parts, odd]))
        response = http.post(case["path"], json=body | {"model": "m", "engine_options": {"text": "a"}})
        statuses.add(response.status_code)
        assert response.status_code < 500, (body, response.text)
    assert statuses >= {200, 400}
