"""The fields, headers and routes that programs written for `vllm serve` use."""

import json
from importlib.metadata import version

import pytest

from tests.integration.api.helpers import (
    APIS,
    ASK,
    CHAT_TIDE,
    TIDE,
    body_for,
    call,
    chat_prompt,
    says,
    sse,
    unique,
)

CHAT, COMPLETIONS, RESPONSES, MESSAGES = APIS
TEXT = f"<think>\nHm 潮.\n</think>\n\nChecking 🌊.{call(port='Cork')}"
END = 2


def ids(http, **body):
    return http.post("/tokenize", json=body).json()["tokens"]


def chunks(http, path, **fields):
    response = http.post(path, json=body_for(path, 200, stream=True, **fields))
    return [event.json for event in sse(response) if event.data != "[DONE]"]


@pytest.mark.parametrize("logprobs", [False, True])
@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_token_ids_are_all_that_went_in_and_came_out(http, path, logprobs):
    fields = {"return_token_ids": True, "n": 2, "engine_options": {"text": TEXT}}
    if path == CHAT:
        fields |= {"tools": [CHAT_TIDE], "logprobs": logprobs}
        prompt = ids(http, messages=ASK, tools=[CHAT_TIDE])
    else:
        fields |= {"logprobs": 0 if logprobs else None}
        prompt = ids(http, prompt="High water")
    written = [*ids(http, prompt=TEXT), END]
    whole, streamed = http.post(path, json=body_for(path, 200, **fields)).json(), chunks(http, path, **fields)
    for answer in (whole, streamed[0]):
        assert (answer if path == CHAT else answer["choices"][0])["prompt_token_ids"] == prompt
    for index, choice in enumerate(whole["choices"]):
        own = [part for chunk in streamed for part in chunk["choices"] if part["index"] == index]
        assert choice["token_ids"] == [token for part in own for token in part["token_ids"]] == written
        assert (choice["logprobs"] is not None) == logprobs


def test_hidden_reasoning_hides_its_ids(http):
    fields = {
        "return_token_ids": True,
        "include_reasoning": False,
        "engine_options": {"text": "<think>secret</think>Dawn."},
    }
    whole = http.post(CHAT, json=body_for(CHAT, 200, **fields)).json()["choices"][0]["token_ids"]
    streamed = [token for chunk in chunks(http, CHAT, **fields) for token in chunk["choices"][0]["token_ids"]]
    assert whole == streamed == [*ids(http, prompt="Dawn."), END]


def test_a_response_has_the_logprobs_of_its_text_alone(client):
    options = {"model": "m", "input": "Hi", "top_logprobs": 1}
    said = says("<think>\nHm.\n</think>\n\nAt dawn.", include_reasoning=False)
    (message,) = client.responses.create(**options, **said).output
    assert "".join(entry.token for entry in message.content[0].logprobs) == "At dawn."


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_continuous_usage(http, path):
    options = {"include_usage": True, "continuous_usage_stats": True}
    *parts, last = chunks(
        http, path, stream_options=options, tools=[CHAT_TIDE], engine_options={"text": TEXT}
    )
    counts = [chunk["usage"]["completion_tokens"] for chunk in parts]
    assert counts == sorted(counts) and len(set(counts)) > 10
    assert parts[-1]["usage"].items() <= last["usage"].items()


def test_the_older_functions(client, http):
    request = {"model": "m", "messages": ASK, "functions": [TIDE], **says(call(port="Cork") * 2)}
    (choice,) = client.chat.completions.create(**request).choices
    called = choice.message.function_call
    assert (called.name, called.arguments, choice.finish_reason) == (
        "tide",
        '{"port": "Cork"}',
        "function_call",
    )
    assert choice.message.tool_calls is None
    streamed = [chunk.choices[0] for chunk in client.chat.completions.create(**request, stream=True)]
    pieces = [part.delta.function_call for part in streamed if part.delta.function_call]
    assert (pieces[0].name, "".join(piece.arguments for piece in pieces)) == (called.name, called.arguments)
    assert streamed[-1].finish_reason == "function_call"

    older = [
        {"role": "assistant", "content": None, "function_call": called.model_dump()},
        {"role": "function", "name": "tide", "content": "06:10"},
    ]
    newer = [
        {"role": "assistant", "tool_calls": [{"id": "a", "function": called.model_dump()}]},
        {"role": "tool", "tool_call_id": "a", "content": "06:10"},
    ]
    assert chat_prompt(http, ASK + older, functions=[TIDE]) == chat_prompt(
        http, ASK + newer, tools=[CHAT_TIDE]
    )


@pytest.mark.parametrize("path", APIS)
def test_other_names_for_things(http, job, stack, path):
    name = unique()
    fields = {
        "vllm_xargs": {"text": "Dawn."},
        "request_id": name,
        "safety_identifier": "u",
        "logit_bias": {"40": -500},
    }
    body = body_for(path, **fields, priority=1, session_id=7)
    del body["model"]
    response = http.post(path, json=body, headers={"X-Vllm-Priority": "-3", "X-data-parallel-rank": "1"})
    answer = response.json()
    assert "Dawn" in response.text and answer["model"] == "m"
    assert response.headers["request-id"] == response.headers["X-Request-Id"] == answer["id"]
    sent = job(answer["id"])
    assert (sent["priority"], sent["sampling"]["logit_bias"]) == (-3, {"40": -100})
    assert stack.metrics_record(x_request_id=name)["user"] == "u"


def test_both_forms_of_a_structural_tag(http, job):
    older = {"type": "structural_tag", "triggers": ["<f"], "structures": [{"begin": "<f>", "end": "</f>"}]}
    tag = {
        "type": "tag",
        "begin": "<f>",
        "content": {"type": "json_schema", "json_schema": {}},
        "end": "</f>",
    }
    whole = {"type": "triggered_tags", "triggers": ["<f"], "tags": [tag]}
    newer = json.dumps({"type": "structural_tag", "format": whole})
    for fields in ({"response_format": older}, {"structured_outputs": {"structural_tag": newer}}):
        sent = job(http.post(CHAT, json=body_for(CHAT, **fields)).json()["id"])
        assert sent["constraint"]["structural_tag"] == whole


def test_a_special_token_in_a_shaped_answer_keeps_its_text(client):
    def answer(**fields):
        request = {"model": "m", "messages": ASK, **says("a<|im_start|>b", **fields)}
        return client.chat.completions.create(**request).choices[0].message.content

    assert (answer(), answer(guided_regex=".{14}")) == ("ab", "a<|im_start|>b")


def test_probes(http):
    assert http.get("/version").json() == {"version": version("tailrace")}
    assert http.get("/ping").status_code == http.post("/ping").status_code == 200
    with http.stream("POST", CHAT, json=body_for(CHAT, 5000, stream=True, engine_options={"step_ms": 20})):
        assert http.get("/load").json()["server_load"] >= 1
    info = http.get("/tokenizer_info").json()
    assert info["eos_token"] == "<|im_end|>" and "messages" in info["chat_template"]
    assert http.get("/tokenizer_info", params={"model": "other"}).status_code == 404
