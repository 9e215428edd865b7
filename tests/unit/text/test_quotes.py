"""Gemma writes the quotes of JSON or Python in place of its own, and `=` in place of a colon."""

import json
import random

import pytest

from tailrace_pipeline.text import TextMachine
from tailrace_runtime.formats import tool_format
from tests.unit.text.support import HARD_STRINGS, calls_of, parse, parsing, random_calls

every_gemma = pytest.mark.parametrize("name", ["gemma4", "functiongemma"])


def call(name, arguments, tool="note"):
    """A `§` in the arguments stands for the format's own quote."""
    row = tool_format(name)
    return row.call_open + tool + arguments.replace("§", row.arguments.quote) + row.call_close


def in_mixed_notation(rng, value):
    if isinstance(value, str):
        return rng.choice(
            [json.dumps(value), json.dumps(value, ensure_ascii=False), repr(value), f"§{value}§"]
        )
    comma = rng.choice([",", ", ", ",\n  "])
    if isinstance(value, list):
        return "[" + comma.join(in_mixed_notation(rng, item) for item in value) + "]"
    if not isinstance(value, dict):
        return rng.choice([json.dumps, repr])(value)
    members = (
        rng.choice([key, in_mixed_notation(rng, key)])
        + rng.choice([":", ": ", "=", " = "])
        + in_mixed_notation(rng, item)
        for key, item in value.items()
    )
    return "{" + comma.join(members) + "}"


@every_gemma
def test_every_mix_of_quotes_and_signs_is_read(name):
    rng = random.Random(name)
    strings = [*HARD_STRINGS, ",count:1", ', "text": "', "',port='", '"}', "',", "<tool_call|>", "a/b"]
    for _ in range(150):
        calls = random_calls(rng, 2, strings)
        calls[0][1]["more"] = {"list": rng.choices(strings, k=3), "a key": rng.choice(strings)}
        text = "".join(call(name, in_mixed_notation(rng, arguments), tool) for tool, arguments in calls)
        result = parse(parsing(name), text, splits=())
        assert (calls_of(result), result["content"]) == (calls, ""), text


@every_gemma
@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        (r'{text:"a\/b \u00e9 \ud83e\udded \d"}', {"text": "a/b é 🧭 \\d"}),
        ('{text:"""one\n"two" three""",port:""}', {"text": 'one\n"two" three', "port": ""}),
        ("{text:'it's fine, isn't it',count=1}", {"text": "it's fine, isn't it", "count": 1}),
        ('{text:"say "hi", then go"}', {"text": 'say "hi", then go'}),
        ('{text:"say §hi§ now"}', {"text": 'say "hi" now'}),
        ('{text:"a§,port:§b",count:1}', {"text": "a", "port": "b", "count": 1}),
        ('{text:§a",port:§b§}', {"text": "a", "port": "b"}),
        ('{text:§say "hi",port:§b§}', {"text": 'say "hi"', "port": "b"}),
        ('{text:"Hi", he said§}', {"text": '"Hi", he said'}),
        ('{text:"a,port:"b"}', {"text": "a", "port": "b"}),
        ('{text:"a" "count":1}', {"text": "a", "count": 1}),
        ("{text:it's,port==1}", {"text": "it's", "port": "=1"}),
        ("{text=§a§,other=§b§,port=http://c:80}", {"text": "a", "other": "b", "port": "http://c:80"}),
        ("(text='a)',count=2,rows=[[1]])", {"text": "a)", "count": 2, "rows": [[1]]}),
    ],
)
def test_a_slip_with_quotes_is_read_and_counted(name, written, arguments):
    result = parse(parsing(name), call(name, written))
    assert (calls_of(result), result["content"], result["malformed"]) == ([("note", arguments)], "", 1)


@every_gemma
@pytest.mark.parametrize(
    "text", ['"hi"', "'hi'", '"', '5"', '"a","b"', 'a",count=1', "{'port': \"x\"}", "\\n"]
)
def test_quotes_inside_the_formats_own_quotes_stay(name, text):
    result = parse(parsing(name), call(name, f"{{text:§{text}§,more:{{a=b:[§{text}§]}}}}"))
    assert (calls_of(result), result["malformed"]) == ([("note", {"text": text, "more": {"a=b": [text]}})], 0)


@every_gemma
@pytest.mark.parametrize("later", ['{port:"b"}', "{port:'b'}", "{port:§b§}", '{"port": "b"}'])
@pytest.mark.parametrize("quote", "\"'")
def test_a_quote_that_is_never_closed_does_not_swallow_the_next_call(name, quote, later):
    result = parse(parsing(name), call(name, f"{{text:{quote}a}}") + call(name, later))
    assert calls_of(result) == [("note", {"text": "a"}), ("note", {"port": "b"})]


def test_a_string_in_ordinary_quotes_streams():
    machine = TextMachine(parsing("gemma4"))
    assert machine.feed('<|tool_call>call:note{text:"' + "a" * 100)[-1] == (
        "arguments",
        '{"text": "' + "a" * 100,
    )
    assert machine.feed("more") == [("arguments", "more")]
