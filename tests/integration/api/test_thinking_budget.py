"""A limit on reasoning, through the gateway and an engine agent."""

import pytest

from tests.integration.api.helpers import APIS, ASK, body_for, says

CHAT, COMPLETIONS, RESPONSES, MESSAGES = APIS
THOUGHT = "one two three four five six seven eight"
SAID = f"<think>{THOUGHT}</think>At dawn."


@pytest.mark.parametrize("per_step", [1, 4, 100])
@pytest.mark.parametrize(
    ("budget", "thought"), [(0, None), (3, "one two three"), (9, THOUGHT), (-1, THOUGHT)]
)
def test_reasoning_is_closed_at_the_budget_and_the_answer_follows(http, budget, thought, per_step):
    options = {"text": SAID, "tokens_per_step": per_step}
    body = body_for(CHAT, 99, n=2, logprobs=True, thinking_token_budget=budget, engine_options=options)
    answer = http.post(CHAT, json=body).json()
    for choice in answer["choices"]:
        assert (choice["message"].get("reasoning"), choice["message"]["content"]) == (thought, "At dawn.")
        assert 2 * len(choice["logprobs"]["content"]) == answer["usage"]["completion_tokens"]


def test_an_answer_without_reasoning_is_not_cut(client):
    text = THOUGHT * 8
    answer = client.chat.completions.create(model="m", messages=ASK, **says(text, thinking_token_budget=2))
    assert answer.choices[0].message.content == text


def test_the_closer_counts_towards_max_tokens(client):
    answer = client.chat.completions.create(
        model="m", messages=ASK, max_tokens=5, **says(SAID, thinking_token_budget=3)
    )
    assert (answer.choices[0].finish_reason, answer.usage.completion_tokens) == ("length", 5)


def test_anthropics_budget(claude):
    thinking = {"type": "enabled", "budget_tokens": 2}
    message = claude.messages.create(model="m", messages=ASK, max_tokens=99, thinking=thinking, **says(SAID))
    assert (message.content[0].thinking, message.content[1].text) == ("one two", "At dawn.")


def test_a_raw_prompt_that_opens_the_reasoning(client):
    said = says(SAID.removeprefix("<think>"), thinking_token_budget=2)
    answer = client.completions.create(model="m", prompt="Tides? <think>", **said)
    assert answer.choices[0].text == "one two\n</think>\n\nAt dawn."
