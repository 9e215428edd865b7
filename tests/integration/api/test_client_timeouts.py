"""The SDKs repeat a request that timed out, so the gateway ends it just before they would."""

import anthropic
import openai
import pytest

from tests.integration.api.helpers import ASK, ENDLESS, anthropic_client, openai_client, unique


def ask_openai(url, **options):
    with openai_client(url).with_options(max_retries=2, timeout=2) as sdk:
        sdk.chat.completions.create(model="m", messages=ASK, **options)


def ask_anthropic(url, **options):
    with anthropic_client(url).with_options(max_retries=2, timeout=2) as sdk:
        sdk.messages.create(model="m", messages=ASK, max_tokens=4000, **options)


@pytest.mark.parametrize("ask", [ask_openai, ask_anthropic])
def test_an_answer_that_would_outlast_the_sdks_timeout_fails_once(stack, ask):
    name = unique()
    with pytest.raises((openai.APIStatusError, anthropic.APIStatusError), match="timeout of 2 s") as raised:
        ask(stack.url, extra_headers={"X-Request-Id": name}, extra_body={"engine_options": ENDLESS})
    assert (raised.value.status_code, raised.value.response.headers["x-should-retry"]) == (504, "false")
    record = stack.metrics_record(x_request_id=name)
    assert (record["status"], record["error_code"]) == ("failed", "deadline_exceeded")
    assert sum(name.encode() in request.value for request in stack.records("requests")) == 1


def test_a_stream_may_outlast_the_timeout_since_that_counts_between_events(http):
    body = {"model": "m", "prompt": "a", "max_tokens": 10, "stream": True, "engine_options": ENDLESS}
    answer = http.post("/v1/completions", json=body, headers={"X-Stainless-Read-Timeout": "0.05"})
    assert '"finish_reason":"length"' in answer.text
