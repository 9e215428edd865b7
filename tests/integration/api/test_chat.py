"""Chat, models and tokenization, through the strict OpenAI SDK."""

import openai
import pytest

from tests.harness.models import SCRIPT_CONTEXT
from tests.integration.api.helpers import (
    ASK,
    CHAT_TIDE,
    HARD_TEXT,
    THINK_SAY_CALL,
    body_for,
    call,
    chat_prompt,
    says,
    sse,
)

PATH = "/v1/chat/completions"


def summary(completion):
    return [
        (
            choice.message.content or "",
            getattr(choice.message, "reasoning_content", None),
            [(one.function.name, one.function.arguments) for one in choice.message.tool_calls or ()],
            choice.finish_reason,
            choice.logprobs and [entry.model_dump() for entry in choice.logprobs.content],
        )
        for choice in completion.choices
    ]


@pytest.fixture
def ask(client):
    """The whole answer, once the SDK's accumulator has made the same of the streamed one."""

    def both(**request):
        request = {"model": "m", "messages": ASK, **request}
        whole = client.chat.completions.create(**request)
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in client.chat.completions.create(
            **request, stream=True, stream_options={"include_usage": True}
        ):
            state.handle_chunk(chunk)
        streamed = state.current_completion_snapshot
        assert summary(streamed) == summary(whole)
        assert streamed.usage == whole.usage
        return whole

    return both


def count(http, text):
    return http.post("/tokenize", json={"prompt": text}).json()["count"]


def test_text_arrives_exactly_and_is_counted(ask, http):
    answer = ask(**says(HARD_TEXT))
    assert summary(answer) == [(HARD_TEXT, None, [], "stop", None)]
    assert answer.usage.prompt_tokens == http.post("/tokenize", json={"messages": ASK}).json()["count"]
    assert answer.usage.completion_tokens == count(http, HARD_TEXT) + 1
    assert answer.usage.total_tokens == answer.usage.prompt_tokens + answer.usage.completion_tokens


def test_a_stream_is_bare_data_lines(http):
    body = body_for(PATH, 99, stream=True, engine_options={"text": HARD_TEXT})
    response = http.post(PATH, json=body)
    assert all(line.startswith("data: ") for line in response.text.splitlines() if line)
    *chunks, last = sse(response)
    assert last.data == "[DONE]"
    assert chunks[0].json["choices"][0]["delta"]["role"] == "assistant"
    keys = {key for chunk in chunks for key in chunk.json}
    assert keys == {"id", "object", "created", "model", "system_fingerprint", "choices"}


def test_reasoning_text_and_parallel_calls(ask):
    answer = ask(tools=[CHAT_TIDE], **says(THINK_SAY_CALL))
    calls = [("tide", '{"port": "Cork"}'), ("tide", '{"port": "Cóbh 🌊"}')]
    assert summary(answer) == [("Checking.", "Need the table.", calls, "tool_calls", None)]
    message = answer.choices[0].message
    assert message.reasoning == message.reasoning_content
    assert len({one.id for one in message.tool_calls}) == 2
    assert answer.usage.completion_tokens_details.reasoning_tokens > 0


def test_one_call_only(ask):
    answer = ask(tools=[CHAT_TIDE], parallel_tool_calls=False, **says(THINK_SAY_CALL))
    assert len(answer.choices[0].message.tool_calls) == 1


def test_a_named_call_ends_with_stop_and_has_no_content(ask):
    choice = {"type": "function", "function": {"name": "tide"}}
    answer = ask(tools=[CHAT_TIDE], tool_choice=choice, **says(call(port="Cork"))).choices[0]
    assert (answer.message.content, answer.finish_reason) == (None, "stop")
    assert answer.message.tool_calls[0].function.name == "tide"


def test_with_tool_choice_none_tools_are_not_shown_and_markers_are_text(ask, job):
    answer = ask(tools=[CHAT_TIDE], tool_choice="none", **says(call(port="Cork")))
    assert answer.choices[0].message.content == call(port="Cork")
    assert "Looks up a tide" not in job(answer.id)["prompt"]


def test_reasoning_can_be_left_out(ask):
    answer = ask(logprobs=True, **says("<think>secret</think>Dawn.", include_reasoning=False))
    assert answer.choices[0].message.content == "Dawn."
    assert "secret" not in answer.model_dump_json()


@pytest.mark.parametrize(
    ("options", "content"),
    [
        ({"stop": "ee fo"}, "one two thr"),
        ({"stop": ["four", "", "two"]}, "one "),
        ({"stop": ["two"], "include_stop_str_in_output": True}, "one two"),
        ({"stop": ["four!"]}, "one two three four"),
        ({"stop": [], "tools": [], "tool_choice": "auto", "n": None}, "one two three four"),
    ],
)
def test_stop_strings(ask, options, content):
    assert summary(ask(**says("one two three four", **options))) == [(content, None, [], "stop", None)]


@pytest.mark.parametrize("limit", ["max_tokens", "max_completion_tokens"])
def test_the_token_limit(ask, limit):
    answer = ask(**{limit: 7})
    assert (answer.choices[0].finish_reason, answer.usage.completion_tokens) == ("length", 7)


def test_each_choice_has_its_own_text_calls_and_finish(ask):
    answer = ask(n=3, tools=[CHAT_TIDE], stop="!", **says(["Dawn", call(port="Cork"), "Late at night! No."]))
    assert [choice.index for choice in answer.choices] == [0, 1, 2]
    assert summary(answer) == [
        ("Dawn", None, [], "stop", None),
        ("", None, [("tide", '{"port": "Cork"}')], "tool_calls", None),
        ("Late at night", None, [], "stop", None),
    ]


def test_logprobs_spell_the_text_also_where_it_was_held_back(ask):
    text = "one two 潮 three"
    answer = ask(n=2, logprobs=True, top_logprobs=2, stop="two 潮!", **says(text))
    for choice in answer.choices:
        assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).startswith(text.encode())
        assert all(entry.top_logprobs[0].bytes == entry.bytes for entry in choice.logprobs.content)


def test_a_failure_mid_stream_is_an_error_event(client):
    request = {
        "model": "m",
        "messages": ASK,
        "extra_body": {"engine_options": {"fail_after": 5, "step_ms": 5}},
    }
    pieces = []
    with pytest.raises(openai.APIError):
        for chunk in client.chat.completions.create(**request, stream=True):
            pieces.append(chunk.choices[0].delta.content)
    assert "".join(pieces)
    with pytest.raises(openai.InternalServerError):
        client.chat.completions.create(**request)


def test_models(client, claude):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [("m", SCRIPT_CONTEXT)]
    assert client.models.retrieve("m").id == "m"
    assert [model.id for model in claude.models.list()] == ["m"]
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("no/such")


def test_tokenize_and_back(http):
    tokenized = http.post("/tokenize", json={"prompt": HARD_TEXT, "return_token_strs": True}).json()
    assert tokenized["count"] == len(tokenized["tokens"]) == len(tokenized["token_strs"])
    assert http.post("/detokenize", json={"tokens": tokenized["tokens"]}).json() == {"prompt": HARD_TEXT}
    refused = http.post("/detokenize", json={"tokens": [87654321]})
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "tokens")


def test_tokenize_gives_the_prompt_that_chat_sends(client, http, job):
    answer = client.chat.completions.create(model="m", messages=ASK, tools=[CHAT_TIDE], max_tokens=1)
    assert job(answer.id)["prompt"] == chat_prompt(http, ASK, tools=[CHAT_TIDE])


@pytest.mark.parametrize(
    "switch",
    [
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"reasoning_effort": "none"},
        {"thinking": {"type": "disabled"}},
        {"reasoning": {"effort": "none"}},
        {"reasoning": {"enabled": False}},
        {"enable_thinking": False},
    ],
)
def test_thinking_can_be_switched_off(http, switch):
    assert chat_prompt(http, ASK, **switch) == chat_prompt(http, ASK) + "<think>\n\n</think>\n\n"


def test_the_last_message_can_be_continued(http):
    messages = [*ASK, {"role": "assistant", "content": "At"}]
    assert chat_prompt(http, messages, continue_final_message=True) == chat_prompt(http, ASK) + "At"
