"""Text completions, through the OpenAI SDK."""

from collections import defaultdict

import pytest

from tests.api.helpers import HARD_TEXT, THINK_SAY_CALL, says, sse

# The SDK calls this whole API deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture
def complete(client, http):
    """The whole answer, once the streamed one has added up to the same.

    The stream is read raw: the SDK's type demands a finish reason on every chunk.
    """

    def both(**request):
        whole = client.completions.create(model="m", **request)
        body = (
            request.pop("extra_body", {})
            | request
            | {"stream": True, "stream_options": {"include_usage": True}}
        )
        *chunks, usage, done = sse(http.post("/v1/completions", json={"model": "m", **body}))
        texts, reasons, offsets = defaultdict(str), {}, defaultdict(list)
        for chunk in chunks:
            (choice,) = chunk.json["choices"]
            texts[choice["index"]] += choice["text"]
            reasons[choice["index"]] = choice["finish_reason"]
            offsets[choice["index"]] += choice["logprobs"]["text_offset"] if choice["logprobs"] else []
        for choice in whole.choices:
            assert (texts[choice.index], reasons[choice.index]) == (choice.text, choice.finish_reason)
            assert offsets[choice.index] == (choice.logprobs.text_offset if choice.logprobs else [])
        assert (usage.json["usage"], done.data) == (whole.usage.to_dict(), "[DONE]")
        return whole

    return both


@pytest.mark.parametrize("text", [HARD_TEXT, THINK_SAY_CALL])
def test_all_output_is_text(complete, text):
    (choice,) = complete(prompt="High", **says(text)).choices
    assert (choice.text, choice.finish_reason) == (text, "stop")


def test_the_sdk_reads_a_stream(client):
    lenient = client.with_options(_extra_kwargs={"_strict_response_validation": False})
    chunks = lenient.completions.create(model="m", prompt="High", stream=True, **says(HARD_TEXT))
    assert "".join(chunk.choices[0].text for chunk in chunks) == HARD_TEXT


def test_stop_as_a_string(complete):
    assert complete(prompt="High", stop="wo th", **says("one two three")).choices[0].text == "one t"


def test_a_batch_with_n_and_echo(complete):
    answer = complete(prompt=["High", "Low"], n=2, echo=True, **says([" a", " b", " c", " d"]))
    assert [choice.text for choice in answer.choices] == ["High a", "High b", "Low c", "Low d"]


def test_token_id_prompts(complete, http):
    tokens = http.post("/tokenize", json={"prompt": "High water"}).json()["tokens"]
    assert complete(prompt=tokens, echo=True, **says("!")).choices[0].text == "High water!"
    batch = complete(prompt=[tokens, tokens[:1]], max_tokens=3)
    assert (batch.usage.prompt_tokens, batch.usage.completion_tokens) == (len(tokens) + 1, 6)


def test_logprobs(complete):
    logprobs = (
        complete(prompt="High", logprobs=2, max_tokens=3, **says("one two three four")).choices[0].logprobs
    )
    assert (logprobs.tokens, logprobs.text_offset) == (["one", " two", " three"], [0, 3, 7])
    assert [
        top[token] for token, top in zip(logprobs.tokens, logprobs.top_logprobs, strict=True)
    ] == logprobs.token_logprobs


@pytest.mark.parametrize(("side", "kept"), [(None, " three four"), ("right", "one two")])
def test_the_prompt_can_be_truncated(complete, side, kept):
    options = says("!", truncate_prompt_tokens=2, truncation_side=side)
    assert complete(prompt="one two three four", echo=True, **options).choices[0].text == f"{kept}!"
