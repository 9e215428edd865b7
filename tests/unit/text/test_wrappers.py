"""A model puts all of a call's arguments into one parameter that the tool does not have."""

import json

import pytest

from tailrace_pipeline.text import TextMachine
from tailrace_runtime.formats import tool_format, tool_formats
from tailrace_schemas.records.job import Tool
from tests.unit.text.support import calls_of, parse, parsing, write_calls

every_format = pytest.mark.parametrize("row", tool_formats(), ids=lambda row: row.name)
ARGUMENTS = {"text": 'say "é"\n', "port": "80", "count": 2**64 + 1, "rows": [[1]]}


@every_format
def test_wrapped_arguments_are_unwrapped_and_counted(row):
    for wrapped in (
        {"arguments": ARGUMENTS},
        {"input": json.dumps(ARGUMENTS)},
        {"parameters": "\n" + json.dumps(ARGUMENTS, indent=2)},
    ):
        text = write_calls(row, [("note", wrapped), ("note", {"count": 1})])
        result = parse(parsing(row.name), text, splits=())
        assert (calls_of(result), result["malformed"]) == ([("note", ARGUMENTS), ("note", {"count": 1})], 1)


@pytest.mark.parametrize("name", ["deepseek_v4", "qwen3_coder", "hermes", "gemma4", "pythonic"])
def test_an_empty_wrapper_gives_no_arguments(name):
    result = parse(parsing(name), write_calls(tool_format(name), [("ping", {"arguments": {}})]), splits=())
    assert calls_of(result) == [("ping", {})]


@pytest.mark.parametrize("name", ["deepseek_v4", "hermes", "gemma4"])
@pytest.mark.parametrize(
    ("parameters", "arguments"),
    [
        ({"properties": {"input": {}, "text": {}}}, {"input": {"text": "a"}}),
        ({"properties": {"input": {}, "text": {}}}, {"input": '{"text": "a"}'}),
        ({"allOf": [{"properties": {"input": {}}}], "properties": {"text": {}}}, {"input": {"text": "a"}}),
        ({"properties": {"text": {}}, "required": ["input"]}, {"input": {"text": "a"}}),
        ({"type": "object"}, {"input": {}}),
        ({"properties": {"text": {}}}, {"input": {"other": "a"}}),
        ({"properties": {"text": {}}}, {"input": {"text": "a"}, "text": {"text": "b"}}),
        ({"properties": {"text": {}}}, {"input": "{not JSON"}),
        ({"properties": {"text": {}}}, {"inputs": {"text": "a"}}),
    ],
)
def test_what_is_no_wrapper_stays(name, parameters, arguments):
    options = parsing(name, tools=[Tool(name="note", parameters=parameters)])
    result = parse(options, write_calls(tool_format(name), [("note", arguments)]), splits=())
    assert (calls_of(result), result["malformed"]) == ([("note", arguments)], 0)


@pytest.mark.parametrize("name", ["qwen3_coder", "minimax_m3", "functiongemma"])
@pytest.mark.parametrize("text", ["", "words", '{"other": 1}'])
def test_text_under_a_wrappers_key_stays_text(name, text):
    calls = [("note", {"input": text})]
    assert calls_of(parse(parsing(name), write_calls(tool_format(name), calls), splits=())) == calls


def test_only_a_possible_wrapper_waits_and_it_is_passed_on_when_cut_off():
    opening = '<tool_call>{"name": "note", "arguments": '
    assert TextMachine(parsing("hermes")).feed(opening + '{"input": "a')[-1] == ("arguments", '{"input": "a')
    result = parse(parsing("hermes"), opening + '{"input": {"text": "a', "length")
    assert result["tool_calls"] == [{"name": "note", "arguments": '{"input": {"text": "a'}]
