"""Text completions, through the OpenAI SDK."""

from collections import defaultdict

import pytest

from tailrace_gateway.api.completions.offsets import TextOffsets
from tests.integration.api.helpers import HARD_TEXT, THINK_SAY_CALL, says, sse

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


@pytest.mark.parametrize(
    ("text", "options", "offsets"),
    [
        # The tokens are half of ざ, its other half, and " b".
        ("ざ b", {}, [0, 0, 1, 3]),
        ("one<|im_start|> two", {}, [0, 3, 3, 7]),
        ("one<|im_start|> two", {"skip_special_tokens": False}, [0, 3, 15, 19]),
        ("one two three", {"stop": "wo th"}, [0, 3, 5]),
        ("one two three", {"stop": "wo x"}, [0, 3, 7, 13]),
    ],
)
def test_offsets_lie_where_the_tokens_are_in_the_text(complete, text, options, offsets):
    """The end-of-sequence token, if there is one, lies at the text's end."""
    assert (
        complete(prompt="a", logprobs=0, **says(text, **options)).choices[0].logprobs.text_offset == offsets
    )


def test_offsets_of_an_echo(http):
    body = {"prompt": ["ざざ b", "a"], "echo": True, "logprobs": 0, "engine_options": {"text": "ざ c"}}
    expected = [[0, 0, 1, 1, 2, 4, 4, 5, 7], [0, 1, 1, 2, 4]]
    choices = http.post("/v1/completions", json=body).json()["choices"]
    assert [choice["logprobs"]["text_offset"] for choice in choices] == expected
    streamed = [[], []]
    *chunks, _ = sse(http.post("/v1/completions", json=body | {"stream": True}))
    for chunk in chunks:
        (choice,) = chunk.json["choices"]
        streamed[choice["index"]] += choice["logprobs"]["text_offset"] if choice["logprobs"] else []
    assert streamed == expected


@pytest.mark.parametrize(
    ("tokens", "text", "expected"),
    [
        pytest.param([b"<s>", b" one", b" two"], "one two", [0, 0, 3], id="start token and leading space"),
        pytest.param(["café".encode(), b" au"], "cafe\u0301 au", [0, 5], id="normalized prompt"),
        pytest.param([b"\xe3", b"b", b"c"], "\ufffdbc", [0, 1, 2], id="broken character"),
        pytest.param(
            [b"\xe3", b"\x81", b"b", b"c"], "\ufffd\ufffdbc", [0, 0, 1, 3], id="replaced by the byte"
        ),
    ],
)
def test_offsets_where_tokens_and_text_differ(tokens, text, expected):
    offsets = TextOffsets()
    offsets.add_text(text)
    assert [offsets.add_token(token) for token in tokens] == expected
