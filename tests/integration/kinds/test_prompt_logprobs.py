"""The shapes of a prompt's logprobs, whose numbers `test_real_models.py` checks."""

import pytest

from tests.harness import run
from tests.integration.api.helpers import sse

PROMPT = "High water at noon"
ECHO = {"model": "m", "prompt": PROMPT, "echo": True, "logprobs": 1, "engine_options": {"text": " today"}}


def test_an_echo_begins_the_logprobs_streamed_or_not(mixed):
    choices = mixed.http.post("/v1/completions", json=ECHO | {"n": 2}).json()["choices"]
    lists = choices[1]["logprobs"]
    assert "".join(lists["tokens"]).startswith(choices[1]["text"]) and choices[1]["text"] == f"{PROMPT} today"
    assert (lists["token_logprobs"][:2], lists["top_logprobs"][:2]) == ([None, 0], [None, {" water": 0}])
    assert lists["text_offset"][:5] == [0, 4, 10, 13, 18]
    events = sse(mixed.http.post("/v1/completions", json=ECHO | {"stream": True}))
    parts = [event.json["choices"][0] for event in events if event.data != "[DONE]"]
    assert "".join(part["text"] for part in parts) == choices[1]["text"]
    for name, whole in lists.items():
        assert [item for part in parts if part["logprobs"] for item in part["logprobs"][name]] == whole


@pytest.mark.parametrize("logprobs", [None, 0])
def test_no_token_is_made_for_max_tokens_0(mixed, logprobs):
    answer = mixed.http.post("/v1/completions", json=ECHO | {"max_tokens": 0, "logprobs": logprobs}).json()
    (choice,) = answer["choices"]
    assert (choice["text"], choice["finish_reason"], answer["usage"]["completion_tokens"]) == (
        PROMPT,
        "length",
        0,
    )
    assert choice["logprobs"] is None if logprobs is None else "".join(choice["logprobs"]["tokens"]) == PROMPT


def test_vllms_own_field(mixed):
    body = {
        "model": "m",
        "messages": [{"role": "user", "content": PROMPT}],
        "max_tokens": 1,
        "return_token_ids": True,
    }
    answer = mixed.http.post("/v1/chat/completions", json=body | {"prompt_logprobs": 0}).json()
    first, *rows = answer["prompt_logprobs"]
    assert first is None and [int(*row) for row in rows] == answer["prompt_token_ids"][1:]
    assert {"logprob": 0, "rank": 1, "decoded_token": " noon"} in [
        one for row in rows for one in row.values()
    ]
    for wrong in ({"prompt_logprobs": 21}, {"prompt_logprobs": 1, "stream": True}):
        assert (
            mixed.http.post("/v1/chat/completions", json=body | wrong).json()["error"]["param"]
            == "prompt_logprobs"
        )


def test_they_are_recorded_only_with_the_prompts(mixed, tmp_path):
    answer = mixed.http.post("/v1/completions", json=ECHO).json()
    mixed.metrics_record(answer["id"])
    for flags in ([], ["--prompts"]):
        file = tmp_path / f"{len(flags)}.jsonl"
        assert run("record", answer["id"], "-o", file, *flags, *mixed.kafka_flags).returncode == 0
        assert ("noon" in file.read_text(), 'prompt_logprobs","t' in file.read_text()) == (bool(flags),) * 2
        assert run("replay", file, "--check").returncode == 0
