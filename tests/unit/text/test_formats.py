"""Every row of the tables: found by its names, and read back as it says that it is written."""

import json
import os
import random
import subprocess
import sys

import pytest

from tailrace_pipeline.text import TextMachine
from tailrace_runtime.formats import (
    UnknownFormat,
    detect_formats,
    reasoning_format,
    reasoning_formats,
    reasoning_in_force,
    reasoning_state,
    tool_format,
    tool_formats,
)
from tests.unit.text.support import calls_of, parse, parsing, random_calls, run, write_calls

every_tool_format = pytest.mark.parametrize("row", tool_formats(), ids=lambda row: row.name)


@every_tool_format
def test_calls_are_read_back_in_every_spelling(row):
    rng = random.Random(row.name)
    for spelling in (row, row, row, *row.variants):
        calls = random_calls(rng)
        result = parse(parsing(row.name), write_calls(spelling, calls), splits=())
        assert (calls_of(result), result["content"], result["finish_reason"]) == (calls, "", "tool_calls")
        assert len(set(result["ids"])) == len(calls)


@every_tool_format
def test_a_string_streams_and_is_passed_on_when_cut_off(row):
    text = write_calls(row, [("note", {"text": "so far|the rest"})]).partition("|the rest")[0]
    result = parse(parsing(row.name), text, "length", splits=())
    assert result["tool_calls"] == [{"name": "note", "arguments": '{"text": "so far'}]
    assert (result["malformed"], result["finish_reason"]) == (1, "length")
    machine = TextMachine(parsing(row.name))
    assert machine.feed(text)[-1] == ("arguments", '{"text": "so far')
    assert not machine.holding


@every_tool_format
def test_a_call_that_is_cut_off_anywhere_has_no_markup_between_its_arguments(row):
    text = write_calls(row, [("note", {"text": "word", "count": 1})])
    for length in range(len(text)):
        for call in run(TextMachine(parsing(row.name)), [text[:length]], "length")["tool_calls"]:
            assert call["arguments"][:1] in ("", "{"), text[:length]
            assert call["arguments"].partition('"word"')[2][:1] in ("", ","), text[:length]


@every_tool_format
def test_reasoning_then_calls_of_which_one_is_allowed(row):
    reasoning = reasoning_in_force("qwen3", row.name)
    text = reasoning.open + "Why." + reasoning.close + write_calls(row, [("ping", {}), ("note", {})])
    result = parse(parsing(row.name, "qwen3", parallel_tool_calls=False), text, "length", splits=())
    assert (result["reasoning"], result["content"], calls_of(result)) == ("Why.", "", [("ping", {})])
    assert result["finish_reason"] == "tool_calls"


@pytest.mark.parametrize(
    "row", [row for row in tool_formats() if not row.reasoning], ids=lambda row: row.name
)
def test_text_around_calls_drafts_and_requests_without_tools(row):
    call, made = write_calls(row, [("note", {"count": 1})]), [("note", {"count": 1})]
    result = parse(parsing(row.name), f"Before. {call} Between. {call} After.", splits=())
    assert (result["content"], calls_of(result)) == ("Before.  Between.  After.", made * 2)
    assert parse(parsing(row.name, tools=[]), call, splits=())["content"] == call
    result = parse(parsing(row.name, "qwen3"), f"<think>Try {call} or {call}\n", splits=())
    assert (result["reasoning"], calls_of(result)) == (f"Try {call} or ", made)


@pytest.mark.parametrize("row", [row for row in reasoning_formats() if row.splits], ids=lambda row: row.name)
def test_reasoning_is_split_from_the_answer(row):
    rest = "Step one.\n\nStep two." + row.close + row.answer_open + "The answer." + row.answer_close
    for text, opened in ((row.open + rest, False), (rest, True)):
        result = parse(parsing(None, row.name, starts_in_reasoning=opened), text, splits=())
        assert (result["reasoning"], result["content"]) == ("Step one.\n\nStep two.", "The answer.")
    assert reasoning_state(row.name, None, "Prompt" + row.open + "\n") == (True, True)
    assert reasoning_state(row.name, None, row.open + "Earlier turns") == (False, True)


@pytest.mark.parametrize("row", [row for row in reasoning_formats() if row.splits], ids=lambda row: row.name)
def test_a_message_that_is_continued_inside_its_open_block_starts_in_reasoning(row):
    def state(template, written):
        return reasoning_state(row.name, None, f"User: {row.open}? Assistant:{template}{written}", written)

    assert state("", row.open + "First") == state(row.open, "First") == (True, True)
    assert state("", "First") == state(row.open, f"First{row.close}Then") == (False, False)


def test_vllms_names():
    tools = {"musespark": "muse", "ripple": "hermes", "zaya_xml": "zaya", "plamo3": "plamo3"}
    assert {name: tool_format(name).name for name in tools} == tools
    for name in ("holo2", "minicpmv", "ripple", "zaya"):
        assert parse(parsing(None, name), "<think>a</think>b")["reasoning"] == "a"
    assert detect_formats("<|plamo:begin_think:plamo|><|plamo:begin_tool_requests:plamo|>") == ("plamo3",) * 2


def test_no_name_means_two_rows():
    for rows, find in ((tool_formats(), tool_format), (reasoning_formats(), reasoning_format)):
        assert all(find(name) is row for row in rows for name in (row.name, *row.aliases))
    assert tool_format("MiniMax-M2").name == "minimax_m2"
    with pytest.raises(UnknownFormat, match=r"'hermez'.*hermes"):
        tool_format("hermez")


@pytest.mark.parametrize("suffix", [":6124c78e", ""])
def test_a_hunyuan_checkpoints_own_suffix(suffix):
    text = "<tool_calls><tool_call>ping<tool_sep></tool_call></tool_calls>".replace(">", suffix + ">")
    tools, reasoning = detect_formats("", text)
    result = parse(parsing(tools, reasoning), f"<think{suffix}>Why.</think{suffix}>{text}")
    assert (result["reasoning"], result["content"], calls_of(result)) == ("Why.", "", [("ping", {})])
    assert tool_format(tools).call_open == f"<tool_call{suffix}>"


def test_templates_without_formats_and_with_assembled_tags():
    assert detect_formats("{{ messages }}") == (None, None)
    assert detect_formats("｜DSML｜", '<｜DSML｜ calls>\n<｜DSML｜ invoke name="a">')[0] == "deepseek_v41"


def test_a_package_adds_a_format(tmp_path):
    (tmp_path / "acme.py").write_text(
        "from tailrace_runtime.formats import Envelope, ToolFormat\n"
        'ACME = ToolFormat(name="acme", call_open="<acme>", arguments=Envelope(), call_close="</acme>",'
        ' signature=("<acme>",))\n'
    )
    (info := tmp_path / "acme-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[tailrace.formats]\nacme = acme:ACME\n")
    line = {
        "tool_parser": "acme",
        "chunks": ['<acme>{"name": "a"}</acme>'],
        "request": {"tools": [{"name": "a"}]},
    }
    program = (
        "from tailrace.main import main; from tailrace_runtime.formats import detect_formats; "
        "assert detect_formats('<acme> <tool_call>')[0] == 'acme'; main(['parse'])"
    )
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    output = subprocess.check_output(
        [sys.executable, "-c", program], input=json.dumps(line).encode(), env=environment
    )
    assert json.loads(output)["tool_calls"] == [{"name": "a", "arguments": "{}"}]
