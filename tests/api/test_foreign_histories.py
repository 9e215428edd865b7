"""A history that another provider or client wrote is usable."""

import json
import typing

import pytest
from openai.types.responses.response_input_item_param import ResponseInputItemParam

from tailrace_schemas.api.responses import InputItem
from tests.api.helpers import APIS, ASK, CHAT_TIDE, CLAUDE_TIDE, body_for, chat_prompt

CHAT, _, RESPONSES, MESSAGES = APIS
NOTE = "[An image was left out, because this model reads only text.]"
PNG = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}


@pytest.fixture
def prompt(http, job):
    def of(path, **fields):
        response = http.post(path, json=body_for(path, **fields))
        assert response.status_code == 200, response.text
        return job(response.json()["id"])["prompt"]

    return of


def test_the_shared_cases(http, shared):
    for line in (shared / "cases/histories.jsonl").read_text().splitlines():
        case = json.loads(line)
        response = http.post(case["path"], json=case["body"] | {"model": "m"})
        assert response.status_code == case["expect_status"], (case["id"], response.text)


def test_every_item_of_openais_sdk_is_known():
    def types(union):
        return {
            name
            for model in typing.get_args(union)
            for name in typing.get_args(typing.get_type_hints(model)["type"])
            if isinstance(name, str)
        }

    # These two ask the server to do something.
    unknown = types(ResponseInputItemParam) - types(typing.get_args(InputItem)[0])
    assert unknown == {"compaction_trigger", "configuration_update"}


def test_items_of_other_agents_and_servers(prompt):
    text = prompt(
        RESPONSES,
        input=[
            {"type": "compaction", "encrypted_content": "sealed"},
            {"type": "mcp_call", "name": "timetable", "arguments": "{}", "output": "hosted"},
            {"type": "local_shell_call", "call_id": "c", "action": {"command": ["hosted"]}},
            {"type": "current_time_reminder", "current_time": "noon"},
            {
                "type": "agent_message",
                "author": "lead",
                "content": [
                    {"type": "input_text", "text": "Count the ferries."},
                    {"type": "encrypted_content", "encrypted_content": "sealed"},
                ],
            },
        ],
    )
    assert "user\nMessage from the agent lead:\nCount the ferries." in text
    assert "Earlier turns were left out" in text and "now noon" in text
    assert "sealed" not in text and "hosted" not in text


@pytest.mark.parametrize(
    "part",
    [
        {"type": "thinking", "thinking": "Lit at dawn."},
        {"type": "thinking", "thinking": [{"type": "text", "text": "Lit at dawn."}]},
        {"type": "reasoning", "text": "Lit at dawn."},
    ],
)
def test_reasoning_as_a_content_part(http, part):
    def history(**assistant):
        return chat_prompt(http, [*ASK, {"role": "assistant", **assistant}], add_generation_prompt=False)

    parts = [part, {"type": "redacted_thinking", "data": "x"}, {"type": "text", "text": "Yes."}]
    assert history(content=parts) == history(content="Yes.", reasoning_content="Lit at dawn.")


@pytest.mark.parametrize("strict", [False, True])
def test_a_null_keyword_is_an_absent_one(http, job, strict):
    sent = {"type": "object", "required": None, "properties": {"enum": {"enum": None, "default": None}}}
    tool = {"type": "function", "function": {"name": "kiln", "parameters": sent, "strict": strict}}
    (known,) = job(http.post(CHAT, json=body_for(CHAT, tools=[tool])).json()["id"])["parsing"]["tools"]
    assert known["parameters"] == {"type": "object", "properties": {"enum": {"default": None}}}


def test_tools_in_a_developer_message_are_offered(prompt):
    messages = [{"role": "developer", "content": "Be brief.", "tools": [CHAT_TIDE]}, *ASK]
    assert prompt(CHAT, messages=messages).count("Looks up a tide") == 1
    assert prompt(CHAT, messages=messages, tools=[CHAT_TIDE]).count("Looks up a tide") == 1


def test_an_image_in_a_result_becomes_a_note(prompt):
    call = {"id": "c", "function": {"name": "look", "arguments": "{}"}}
    chat = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": [{"type": "image_url", "image_url": {"url": "x"}}]},
    ]
    items = [
        {"type": "function_call", "call_id": "c", "name": "look"},
        {
            "type": "function_call_output",
            "call_id": "c",
            "output": [{"type": "input_image", "image_url": "x"}],
        },
    ]
    turns = [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [PNG]}]},
    ]
    assert NOTE in prompt(CHAT, messages=ASK + chat)
    assert NOTE in prompt(RESPONSES, input=ASK + items)
    assert NOTE in prompt(MESSAGES, messages=ASK + turns)


def test_blocks_of_anthropics_servers(prompt):
    blocks = [
        {"type": "compaction", "content": "We spoke of tides."},
        {"type": "mcp_tool_use", "id": "m", "name": "hosted", "server_name": "s", "input": {}},
        {"type": "mcp_tool_result", "tool_use_id": "m", "content": "hosted"},
    ]
    text = prompt(MESSAGES, messages=[*ASK, {"role": "assistant", "content": blocks}, *ASK])
    assert "We spoke of tides." in text and "hosted" not in text


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"tools": [SEARCH]}, "cannot search the web"),
        ({"messages": [{"role": "user", "content": [PNG]}]}, "reads only text"),
        ({"mcp_servers": [{"type": "url", "url": "x", "name": "x"}]}, "mcp_servers"),
        ({"container": "c"}, "container"),
        ({"thread": {"type": "create"}}, "thread"),
        ({"tools": [SEARCH, CLAUDE_TIDE]}, None),
        ({"tools": [{"type": "code_execution_20250825", "name": "code_execution"}]}, None),
    ],
)
def test_what_messages_refuses(http, fields, said):
    response = http.post(MESSAGES, json=body_for(MESSAGES, **fields))
    assert response.status_code == (400 if said else 200)
    assert "citations" not in response.text
    assert not said or said in response.json()["error"]["message"]
