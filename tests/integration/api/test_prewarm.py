"""A request that only warms the cache gets no output, and is billed for none."""

import pytest

from tests.integration.api.helpers import ASK, says

PREWARM = {"prompt_cache_options": {"prewarm": True}}


@pytest.mark.parametrize("switch", [PREWARM, {"generate": False}])
def test_responses(client, stack, switch):
    whole = client.responses.create(model="m", input="x", **says("Dawn.", **switch))
    with client.responses.stream(model="m", input="x", **says("Dawn.", **switch)) as stream:
        streamed = stream.get_final_response()
    for response in (whole, streamed):
        assert (response.status, response.output, response.usage.output_tokens) == ("completed", [], 0)
    record = stack.metrics_record(whole.id)
    assert (record["prompt_tokens"], record["completion_tokens"]) == (whole.usage.input_tokens, 0)


def test_messages(claude):
    request = {"model": "m", "messages": ASK, "max_tokens": 0, **says("Dawn.")}
    with claude.messages.stream(**request) as stream:
        streamed = stream.get_final_message()
    for message in (claude.messages.create(**request), streamed):
        assert (message.content, message.stop_reason, message.usage.output_tokens) == ([], "max_tokens", 0)


def test_chat(client):
    answer = client.chat.completions.create(model="m", messages=ASK, **says("Dawn.", **PREWARM))
    assert (answer.choices[0].message.content, answer.usage.completion_tokens) == ("", 0)
