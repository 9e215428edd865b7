"""The Messages API, through the strict Anthropic SDK."""

import anthropic
import pytest

from tests.integration.api.helpers import (
    ASK,
    CHAT_TIDE,
    CLAUDE_TIDE,
    HARD_TEXT,
    THINK_SAY_CALL,
    body_for,
    call,
    chat_prompt,
    says,
    sse,
)

REQUEST = {"model": "m", "messages": ASK, "max_tokens": 200}


def summary(message):
    fields = {"type", "text", "thinking", "signature", "name", "input"}
    blocks = [block.model_dump(include=fields) for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence, message.usage.model_dump()


@pytest.fixture
def ask(claude):
    """The whole answer, once the SDK's accumulator has made the same of the streamed one."""

    def both(**request):
        whole = claude.messages.create(**REQUEST | request)
        with claude.messages.stream(**REQUEST | request) as stream:
            assert summary(stream.get_final_message()) == summary(whole)
        return whole

    return both


def test_text_and_its_count(ask, claude):
    shared = {"system": "Be brief.", "tools": [CLAUDE_TIDE]}
    answer = ask(**shared, **says(HARD_TEXT))
    assert summary(answer)[:3] == ([{"type": "text", "text": HARD_TEXT}], "end_turn", None)
    assert (
        claude.messages.count_tokens(model="m", messages=ASK, **shared).input_tokens
        == answer.usage.input_tokens
    )


def test_thinking_text_and_tool_use(ask):
    answer = ask(tools=[CLAUDE_TIDE], thinking={"type": "adaptive"}, **says(THINK_SAY_CALL))
    thinking, text, *calls = answer.content
    assert (thinking.thinking, text.text, answer.stop_reason) == ("Need the table.", "Checking.", "tool_use")
    assert thinking.signature
    assert [block.input for block in calls] == [{"port": "Cork"}, {"port": "Cóbh 🌊"}]


def test_thinking_can_be_omitted(ask):
    answer = ask(thinking={"type": "adaptive", "display": "omitted"}, **says("<think>Hm.</think>Dawn."))
    assert summary(answer)[0] == [{"type": "text", "text": "Dawn."}]


def test_a_forced_tool_stops_for_tool_use_with_exact_numbers(ask):
    answer = ask(
        tools=[CLAUDE_TIDE], tool_choice={"type": "tool", "name": "tide"}, **says(call(port=10**30 + 1))
    )
    assert (answer.stop_reason, answer.content[0].input) == ("tool_use", {"port": 10**30 + 1})


def test_cut_off_arguments_are_passed_on_but_cannot_be_taken_for_whole(claude):
    answer = claude.messages.create(
        **REQUEST | {"max_tokens": 30}, tools=[CLAUDE_TIDE], **says(call(port="a " * 99))
    )
    assert answer.stop_reason == "max_tokens"
    assert answer.content[0].input["INVALID_JSON"].startswith('{"port": "a a')


def test_the_matched_stop_sequence_is_reported(ask):
    answer = ask(stop_sequences=["four", "o th"], **says("one two three four"))
    assert summary(answer)[:3] == ([{"type": "text", "text": "one tw"}], "stop_sequence", "o th")


def test_the_token_limit(ask):
    answer = ask(max_tokens=5)
    assert (answer.stop_reason, answer.usage.output_tokens) == ("max_tokens", 5)


def test_blocks_make_the_same_prompt_as_chat(claude, http, job):
    system = [
        {"type": "text", "text": "x-anthropic-billing-header: cch=12345;"},
        {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}},
    ]
    said = [
        {"type": "thinking", "thinking": "Look.", "signature": "x"},
        {"type": "redacted_thinking", "data": "x"},
        {"type": "tool_use", "id": "a", "name": "tide", "input": {"port": "Cork"}},
    ]
    results = [
        {
            "type": "tool_result",
            "tool_use_id": "a",
            "content": [{"type": "text", "text": "Shut."}],
            "is_error": True,
        },
        {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "A table."}},
        {"type": "text", "text": "Try again."},
    ]
    turns = [*ASK, {"role": "assistant", "content": said}, {"role": "user", "content": results}]
    tools = [CLAUDE_TIDE, {"type": "web_search_20250305", "name": "web_search"}]
    answer = claude.messages.create(**REQUEST | {"messages": turns}, system=system, tools=tools, **says("!"))
    called = {"id": "a", "type": "function", "function": {"name": "tide", "arguments": '{"port": "Cork"}'}}
    messages = [
        {"role": "system", "content": "Be brief."},
        *ASK,
        {"role": "assistant", "content": "", "reasoning": "Look.", "tool_calls": [called]},
        {"role": "tool", "tool_call_id": "a", "content": "Error: Shut."},
        {"role": "user", "content": "A table.\nTry again."},
    ]
    assert job(answer.id)["prompt"] == chat_prompt(http, messages, tools=[CHAT_TIDE])


def test_a_last_assistant_turn_is_continued(claude, http, job):
    answer = claude.messages.create(
        **REQUEST | {"messages": [*ASK, {"role": "assistant", "content": "At"}]}, **says("!")
    )
    assert job(answer.id)["prompt"] == chat_prompt(http, ASK) + "At"


@pytest.mark.parametrize(
    ("fields", "status", "kind", "named"),
    [
        ({"model": "moon"}, 404, "not_found_error", "moon"),
        ({"max_tokens": -1}, 400, "invalid_request_error", "max_tokens"),
        ({"tool_choice": {"type": "tool", "name": "moon"}}, 400, "invalid_request_error", "moon"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image"}]}]},
            400,
            "invalid_request_error",
            "image",
        ),
        ({"system": "tide " * 140_000}, 400, "invalid_request_error", "prompt is too long"),
    ],
)
def test_errors_have_anthropics_shape(claude, fields, status, kind, named):
    with pytest.raises(anthropic.APIStatusError) as refusal:
        claude.messages.create(**REQUEST | fields, stream=True)
    body = refusal.value.body
    assert (refusal.value.status_code, body["type"], body["error"]["type"]) == (status, "error", kind)
    assert named in body["error"]["message"]


def test_a_failure_mid_stream_is_an_error_event(http):
    body = body_for("/v1/messages", 99, stream=True, engine_options={"fail_after": 3, "step_ms": 5})
    events = list(sse(http.post("/v1/messages", json=body)))
    assert (events[0].name, events[-1].name) == ("message_start", "error")
    assert events[-1].json["error"]["type"] == "api_error"
