"""Markers that are left out, doubled or taken from a sibling format."""

import json
import re
from bisect import bisect_left
from dataclasses import replace

import pytest

from tailrace_pipeline.text import TextMachine
from tailrace_runtime.formats import (
    Nested,
    Tagged,
    markers_of,
    reasoning_in_force,
    slips_of,
    tool_format,
    tool_formats,
)
from tests.unit.text.support import calls_of, parse, parsing, run, write_calls

every_format = pytest.mark.parametrize("row", tool_formats(), ids=lambda row: row.name)
NO_MARKERS = ("name_key", "arguments_key", "index_key", "item")
# No value is part of another, or of a key.
CALLS = [
    ("note", {"text": "QUAY", "count": 41, "place": {"label": "MILL", "grid": [52, 63]}, "port": "WEIR"}),
    ("shelf-look_up", {"count": 74, "port": "LOCK", "text": "RACE"}),
    ("note", {"text": "POND"}),
]


def markers_in(row, text):
    """Where each marker of the format stands."""
    literals = [
        value for value in (*vars(row).values(), *vars(row.arguments).values()) if isinstance(value, str)
    ]
    literals += [closer for _, closer in getattr(row.arguments, "typed_key_close", ())]
    own = {row.name, row.call_ids, row.reasoning, *(getattr(row.arguments, key, "") for key in NO_MARKERS)}
    found = {part for literal in literals if literal not in own for part in markers_of(literal)}
    found |= {tag for literal in literals for tag in re.findall(r"<\|\w+\|>", literal) if row.frame_open}
    if (reasoning := reasoning_in_force(None, row.name)) and (frames := reasoning.frames):
        found |= {frames.start, *frames.fields, *frames.bodies, *frames.ends}
    patterns = [re.escape(marker) for marker in found]
    if isinstance(row.arguments, Nested):
        patterns.append(re.escape(row.arguments.prefix) + r"</?\w+>")
    return sorted({match.span() for pattern in patterns for match in re.finditer(pattern, text)})


def leaves(value, path=()):
    """Each value with the keys that it lies under."""
    if isinstance(value, dict):
        return [leaf for key, each in value.items() for leaf in leaves(each, (*path, key))]
    if isinstance(value, list):
        return [leaf for each in value for leaf in leaves(each, path)]
    return [(path, str(value))]


def valid_calls(result):
    for call in result["tool_calls"]:
        try:
            yield call["name"], json.loads(call["arguments"])
        except ValueError:
            continue


def faults(row, damaged, later):
    result = run(TextMachine(parsing(row.name)), [damaged])
    calls = list(valid_calls(result))
    homes = {value: path for _, arguments in CALLS for path, value in leaves(arguments)}
    for _, arguments in calls:
        for path, written in leaves(arguments):
            # A key that no tool has is broken, but misleads nobody.
            is_known = path in homes.values()
            yield from (
                f"{v} is under {path}"
                for v, home in homes.items()
                if v in written and is_known and path != home
            )
    # Where nothing marks a list as calls any more, all of it is content.
    if calls[len(calls) - len(later) :] != later and result["content"] != damaged:
        yield f"a later call is lost: {result}"


@every_format
def test_no_dropped_or_doubled_marker_moves_a_value_or_swallows_a_later_call(row):
    text = write_calls(row, CALLS)
    rest = ("" if row.frame_open else row.section_close) + row.end_of_turn
    ends = [len(write_calls(row, CALLS[:count]).removesuffix(rest)) for count in (1, 2)]
    found = []
    for start, end in markers_in(row, text):
        later = CALLS[1 + bisect_left(ends, end) :]
        for damaged in (text[:start] + text[end:], text[:end] + text[start:]):
            found += [(damaged, fault) for fault in faults(row, damaged, later)]
    assert not found


@every_format
def test_every_listed_slip_is_read_and_counted(row):
    for slip in slips_of(row):
        result = parse(parsing(row.name), write_calls(slip, CALLS[:1]), splits=())
        assert (calls_of(result), result["content"], result["malformed"]) == (CALLS[:1], "", 1), slip


@pytest.mark.parametrize(
    "row", [row for row in tool_formats() if isinstance(row.arguments, Tagged)], ids=lambda row: row.name
)
def test_a_tag_round_a_value_may_be_left_out_or_doubled(row):
    tags, text = row.arguments, write_calls(row, CALLS)
    for tag in (
        tags.value_close,
        *(opener for opener in markers_of(tags.key_close)[1:] if "value" in opener),
    ):
        for match in re.finditer(re.escape(tag), text):
            for written in ("", tag * 2):
                damaged = text[: match.start()] + written + text[match.end() :]
                result = parse(parsing(row.name), damaged, splits=())
                assert (calls_of(result), result["content"], result["malformed"]) == (CALLS, "", 1), damaged


@pytest.mark.parametrize(
    "row", [row for row in tool_formats() if not row.reasoning], ids=lambda row: row.name
)
def test_calls_at_the_very_end_of_reasoning_are_real(row):
    thought = f"<think>Book it.\n{write_calls(row, CALLS[2:])}\n</think>"
    result = parse(parsing(row.name, "qwen3"), thought + "\n", splits=())
    assert (result["reasoning"].strip(), result["content"], calls_of(result)) == ("Book it.", "", CALLS[2:])
    assert not parse(parsing(row.name, "qwen3"), thought + "No.", splits=())["tool_calls"]
    assert not parse(parsing(row.name, "qwen3"), thought, "length", splits=())["tool_calls"]


@pytest.mark.parametrize("name", ["hermes", "kimi_k2", "mistral", "glm47", "minimax_m2", "gemma4"])
def test_a_string_that_is_never_closed_does_not_swallow_a_call_after_prose(name):
    row = tool_format(name)
    closer = getattr(row.arguments, "value_close", None) or getattr(row.arguments, "quote", '"')
    broken = write_calls(row, CALLS[2:]).replace("POND" + closer, "POND")
    result = parse(parsing(name), f"{broken} And now: {write_calls(row, CALLS[1:2])}", splits=())
    assert len(result["tool_calls"]) == 2 and result["malformed"] == 1
    assert list(valid_calls(result))[-1] == CALLS[1]


M3 = "]<]minimax[>["


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        (
            "pythonic",
            "[note(a={1, 2}, b={}, c={'k': {('x',)}}, d=u'x' \"y\", e=[up, down])]",
            {"a": [1, 2], "b": {}, "c": {"k": [["x"]]}, "d": "xy", "e": ["up", "down"]},
        ),
        ("qwen3_coder", "<function=note><parameter=rows>{(2,), (1,)}</parameter>", {"rows": [[2], [1]]}),
        (
            "gemma4",
            '<|tool_call>call:note{text:<|"|>say <|"|>hi<|"|>, then go<|"|>}',
            {"text": 'say "hi", then go'},
        ),
        (
            "gemma4",
            '<|tool_call>call:note{text:<|"|>a,count:1}<tool_call|>b<|"|>}',
            {"text": "a,count:1}<tool_call|>b"},
        ),
        (
            "functiongemma",
            "<start_function_call>note{text:<escape>a,count:1}<end_function_call>",
            {"text": "a", "count": 1},
        ),
        (
            "glm47",
            "<tool_call>other<arg_key>a</arg_key><arg_value>1<arg_key>b</arg_key>2</tool_call>",
            {"a": "1", "b": "2"},
        ),
        (
            "glm47",
            "<tool_call>note<arg_key>text</arg_key><arg_value><tool_call>ping</tool_call> x</arg_value>",
            {"text": "<tool_call>ping</tool_call> x"},
        ),
        (
            "minimax_m3",
            '§<invoke name="note">§<place>§<grid>1§</grid>§<label>a§</label>'
            "§<grid>2§</grid>§</place>§</invoke>".replace("§", M3),
            {"place": {"label": "a", "grid": [1, 2]}},
        ),
    ],
)
def test_one_sensible_reading(name, text, arguments):
    result = parse(parsing(name), text)
    assert (result["content"], [each for _, each in calls_of(result)]) == ("", [arguments])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("openai", "<|channel|>analysis<|message|>Why.<|channel|>final<|message|>So."),
        ("openai", "<|channel|>analysis<|message|>Why.<|end|>assistant<|channel|>final<|message|>So."),
        ("muse", " to=self<|message|>Why.<|eom|>assistant to=user<|message|>So."),
        ("inkling", "<|content_thinking|>Why.<|content_text|>So."),
    ],
)
def test_a_header_starts_its_message_without_the_markers_before_it(name, text):
    result = parse(parsing(name), text)
    assert (result["reasoning"], result["content"]) == ("Why.", "So.")


def test_what_only_begins_like_a_header_is_text():
    result = parse(
        parsing("muse"), " to=self<|message|>Set to=5 now.<|eom|><|start|>assistant<|message|>Go to=bob now"
    )
    assert (result["reasoning"], result["content"]) == ("Set to=5 now.", "Go to=bob now")


DSML = ("deepseek_v32", "deepseek_v4", "deepseek_v41")


@pytest.mark.parametrize("inner", DSML)
@pytest.mark.parametrize("name", DSML)
def test_any_dsml_section_may_stand_round_any_dsml_call(name, inner):
    for tag in ("function_calls", "tool_calls", " calls", "toolcalls", "tool", None):
        section = (f"<｜DSML｜{tag}>\n", f"\n</｜DSML｜{tag}>") if tag else ("", "")
        row = replace(tool_format(inner), section_open=section[0], section_close=section[1])
        result = parse(parsing(name), f"Now.\n\n{write_calls(row, CALLS)}", splits=())
        assert (calls_of(result), result["content"]) == (CALLS, "Now."), tag
        assert bool(result["malformed"]) == (write_calls(row, CALLS) != write_calls(tool_format(name), CALLS))


@pytest.mark.parametrize(
    ("name", "opener"),
    [
        ("gemma4", "<|tool_call>"),
        ("gemma4", "<|tool_call>call:"),
        ("functiongemma", "<start_function_call>"),
        ("glm45", "<tool_call>"),
        ("glm47", "<tool_call>"),
        ("mistral", "[TOOL_CALLS]"),
    ],
)
@pytest.mark.parametrize(
    "thought", ["", "<|channel>thought\nWhy.<channel|>", "<|channel>thought\n<channel|>\n"]
)
def test_a_call_needs_no_opener_at_the_start_of_the_answer_or_after_a_call(name, opener, thought):
    calls = write_calls(tool_format(name), CALLS).replace(opener, "")
    result = parse(parsing(name, "gemma4"), thought + calls, splits=())
    assert (calls_of(result), result["content"], result["malformed"]) == (CALLS, "", 3)


@pytest.mark.parametrize(
    "text", ["call: me", "call:other{a:1}", "note {a}", "Write call:note{count:1} for that."]
)
def test_prose_that_resembles_a_call_without_an_opener_is_content(text):
    result = parse(parsing("gemma4", "gemma4"), f"<|channel>thought\nWhy.<channel|>{text}")
    assert (result["tool_calls"], result["content"]) == ([], text)
