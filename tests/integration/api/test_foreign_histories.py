"""A history that another provider or client wrote is usable."""

import base64
import json
import typing

import pytest
from openai.types.responses.response_input_item_param import ResponseInputItemParam

from tailrace_schemas.api.response_items import InputItem
from tests.integration.api.helpers import APIS, ASK, CHAT_TIDE, CLAUDE_TIDE, FLAT_TIDE, body_for, chat_prompt

CHAT, _, RESPONSES, MESSAGES = APIS
NOTE = "[An image was left out, because this model reads only text.]"
PNG = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
PDF = {
    "type": "document",
    "title": "Lease",
    "source": {"type": "base64", "media_type": "application/pdf", "data": "eA=="},
}
RENT = [{"type": "text", "text": "Rent is 900."}]
FILE_NOTE = "[A file was left out, because this model reads only text.]"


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

    assert types(ResponseInputItemParam) <= types(typing.get_args(InputItem)[0])


def test_items_of_other_agents_and_servers(prompt):
    text = prompt(
        RESPONSES,
        input=[
            {"type": "compaction", "encrypted_content": "sealed"},
            {"type": "mcp_call", "name": "timetable", "arguments": "{}", "output": "At six."},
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
    assert "Earlier turns were left out" in text and "now noon" in text and "At six." in text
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
        {"type": "mcp_tool_listing", "mcp_server_name": "hosted", "tools": []},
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
        ({"tools": [SEARCH], "tool_choice": {"type": "none"}}, None),
        (
            {"tools": [CLAUDE_TIDE, {"type": "code_execution_20250825", "name": "code_execution"}]},
            "code_execution",
        ),
        ({"tools": [CLAUDE_TIDE, {"type": "mcp_toolset", "mcp_server_name": "s"}]}, "mcp_toolset"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        ({"messages": [{"role": "user", "content": [PDF]}]}, "is a document"),
        ({"messages": [{"role": "user"}]}, "content` is required"),
    ],
)
def test_what_messages_refuses(http, fields, said):
    response = http.post(MESSAGES, json=body_for(MESSAGES, **fields))
    assert response.status_code == (400 if said else 200)
    assert "citations" not in response.text
    assert not said or said in response.json()["error"]["message"]


@pytest.mark.parametrize("kind", ["function_call_output", "custom_tool_call_output"])
def test_an_output_without_a_call_id_answers_no_call(client, job, kind):
    items = [*ASK, {"type": kind, "name": "alarm", "output": "Rang."}]
    first = client.responses.create(model="m", input=items, max_output_tokens=1)
    later = client.responses.create(
        model="m", input="So?", previous_response_id=first.id, max_output_tokens=1
    )
    for response in (first, later):
        assert "user\nThe result of a tool call:\nRang." in job(response.id)["prompt"]


@pytest.mark.parametrize("name", [None, "alarm"])
def test_an_output_without_a_call_id_takes_no_other_calls_place(prompt, name):
    items = [
        {"type": "function_call", "call_id": "c", "name": "tide"},
        {"type": "function_call_output", "name": name, "output": "Rang."},
    ]
    if not name:
        items.append({"type": "function_call_output", "call_id": "c", "output": "06:40"})
    assert "The result of a tool call:\nRang." in prompt(RESPONSES, input=ASK + items, tools=[FLAT_TIDE])


def test_a_custom_call_in_a_chat_history(http):
    def history(call):
        return chat_prompt(http, [*ASK, {"role": "assistant", "tool_calls": [{"id": "c", **call}]}])

    custom = history({"type": "custom", "custom": {"name": "edit", "input": "a b"}})
    assert custom == history({"function": {"name": "edit", "arguments": '{"input": "a b"}'}})


def from_a_tool(block):
    return [
        *ASK,
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [block]}]},
    ]


@pytest.mark.parametrize(
    ("block", "shown"),
    [
        (
            {
                "type": "document",
                "title": "Lease",
                "context": "Superseded",
                "source": {"type": "text", "data": "Rent is 900."},
            },
            "<document>\nTitle: Lease\nContext: Superseded\n\nRent is 900.\n</document>",
        ),
        (
            {"type": "search_result", "source": "https://example.org/a", "title": "Lease", "content": RENT},
            "<search_result>\nTitle: Lease\nSource: https://example.org/a\n\nRent is 900.\n</search_result>",
        ),
        ({"type": "document", "source": {"type": "content", "content": RENT}}, "Rent is 900."),
        ({"type": "document", "source": {"type": "content", "content": "Rent is 900."}}, "Rent is 900."),
    ],
)
def test_documents_and_search_results_keep_their_names(prompt, block, shown):
    assert f"user\n{shown}<|im_end|>" in prompt(MESSAGES, messages=[{"role": "user", "content": [block]}])
    assert f"<tool_response>\n{shown}\n</tool_response>" in prompt(MESSAGES, messages=from_a_tool(block))


def test_what_only_a_tool_may_send(prompt):
    assert f"Title: Lease\n\n{FILE_NOTE}" in prompt(MESSAGES, messages=from_a_tool(PDF))
    tabs = {
        "type": "browser_state",
        "tabs": [{"tab_id": "1", "title": "Tides", "url": "https://example.org"}],
    }
    assert '"title":"Tides"' in prompt(MESSAGES, messages=from_a_tool(tabs))


@pytest.mark.parametrize("header", ["data:text/plain;base64,", ""])
def test_a_text_file_is_shown_with_its_name(prompt, header):
    file = {
        "filename": "lease.txt",
        "file_data": header + base64.b64encode("Rent is €900.".encode()).decode(),
    }
    shown = "<document>\nFile name: lease.txt\n\nRent is €900.\n</document>"
    assert shown in prompt(CHAT, messages=[{"role": "user", "content": [{"type": "file", "file": file}]}])
    assert shown in prompt(RESPONSES, input=[{"role": "user", "content": [{"type": "input_file", **file}]}])


@pytest.mark.parametrize("data", [None, b"%PDF-1.7", b"PK\0\0", b"\xff\xd8\xff"])
def test_any_other_file_is_a_named_note_from_a_tool_and_an_error_from_a_user(prompt, http, data):
    file = {"type": "input_file", "filename": "lease", "file_data": data and base64.b64encode(data).decode()}
    output = {"type": "function_call_output", "call_id": "c", "output": [file]}
    assert f"File name: lease\n\n{FILE_NOTE}" in prompt(RESPONSES, input=[*ASK, output])
    refused = http.post(RESPONSES, json=body_for(RESPONSES, input=[{"role": "user", "content": [file]}]))
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "input[0].content[0]")


def test_system_turns_change_the_tools(prompt):
    def change(kind, **tool):
        return {"role": "system", "content": [{"type": kind, "tool": tool}]}

    moon = change("tool_addition", type="tool_definition", definition=CLAUDE_TIDE | {"name": "moon"})
    no_tide, tide = (
        change(kind, type="tool_reference", name="tide") for kind in ("tool_removal", "tool_addition")
    )
    compacted = {
        "role": "assistant",
        "content": [{"type": "compaction", "content": "So far.", "tool_changes": moon["content"]}],
    }
    for turns, names in [
        ([moon, no_tide], ["moon"]),
        ([no_tide, tide], ["tide"]),
        ([compacted], ["tide", "moon"]),
    ]:
        text = prompt(MESSAGES, messages=[*ASK, *turns, *ASK], tools=[CLAUDE_TIDE])
        assert [name for name in ("tide", "moon") if f'"name": "{name}"' in text] == names


def test_a_system_turn_may_hold_only_a_setting_or_last_one_turn(prompt):
    effort = {"role": "system", "output_config": {"effort": "none"}}
    assert prompt(MESSAGES, messages=[*ASK, effort]) == prompt(MESSAGES, output_config={"effort": "none"})
    hint = {"role": "system", "content": "Be brief.", "clear_at": "next_user_message"}
    assert "Be brief." in prompt(MESSAGES, messages=[*ASK, hint])
    assert "Be brief." not in prompt(MESSAGES, messages=[*ASK, hint, *ASK])


def test_thinking_between_tools_is_thinking_off(prompt):
    off = prompt(MESSAGES, thinking={"type": "disabled"})
    assert prompt(MESSAGES, thinking={"type": "between_tools"}) == off != prompt(MESSAGES)
