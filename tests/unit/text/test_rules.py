"""The rules of docs/parsing.md, and each family's oddities, one case a row."""

import json

import pytest

from tailrace_pipeline.text import TextMachine
from tailrace_schemas.records.job import Tool
from tests.unit.text.support import parse, parsing

PING = '<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>'
PINGED = [("ping", "{}")]
QWEN = "<tool_call>\n<function=note>\n"
END = "</function>\n</tool_call>"
M3 = "]<]minimax[>["


def hermes(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def note(arguments):
    return [("note", arguments)]


def seen(result):
    return result["content"], [(call["name"], call["arguments"]) for call in result["tool_calls"]]


CALLS = [
    ("hermes", hermes('{"arguments": {"a": 1}, "name": "note"}'), "", note('{"a": 1}')),
    (
        "hermes",
        hermes('{"id": 3, "name": "note", "parameters": {"a":1e999 }, "x": [1]}'),
        "",
        note('{"a":1e999 }'),
    ),
    ("hermes", hermes('{"name": "ping"}'), "", PINGED),
    ("hermes", hermes('{"name": "ping", "arguments": null}'), "", PINGED),
    ("hermes", hermes('{"name": "note", "arguments": "{\\"a\\": 1}"}'), "", note('{"a": 1}')),
    ("hermes", hermes('{"name": "other", "arguments": {}}'), "", [("other", "{}")]),
    ("hermes", hermes('{"name": "note", "arguments": {"a": 1') + "Hi", "Hi", note('{"a": 1')),
    ("hermes", hermes('{"name": "note", "arguments": {"a": b,}}'), "", note('{"a": b,}')),
    ("hermes", hermes('{"name": "ping", "arguments": {}'), "", PINGED),
    ("hermes", hermes('{"name": "ping", "arguments": {}}}'), "", PINGED),
    (
        "hermes",
        hermes('{"name": "ping", "arguments": {}}\n{"name": "ping", "arguments": {}}'),
        "",
        PINGED * 2,
    ),
    ("hermes", hermes('{"name": "ping", "arguments": {}} sent'), " sent\n", PINGED),
    ("hermes", '<tool_call>{"name": "ping", "arguments": {}}', "", PINGED),
    ("hermes", '<tool_call>{"name": "ping", "arguments": {}}\n' + PING, "", PINGED * 2),
    ("hermes", f"<tool_call> {PING}", "<tool_call> ", PINGED),
    ("hermes", f"Look:\n{PING}\n \n{PING}\n", "Look:\n\n", PINGED * 2),
    ("hermes", f"{PING}\n<tool_call> is the tag", "\n<tool_call> is the tag", PINGED),
    ("hermes", f"```\n{PING}\n```", "```\n\n```", PINGED),
    ("llama3_json", 'So {"type": "function", "name": "ping", "parameters": {}}; done', "So ; done", PINGED),
    ("llama3_json", '<|python_tag|>{"name": "other", "parameters": {}}', "", [("other", "{}")]),
    ("llama3_json", '<|python_tag|>brave_search.call(query="a")', "", [("brave_search", '{"query": "a"}')]),
    ("mistral", '[TOOL_CALLS]note{"a": 1}Done', "Done", note('{"a": 1}')),
    ("mistral", '[TOOL_CALLS] [{"name": "ping", "arguments": {}, "id": "abc"}] [/TOOL_CALLS]', "", PINGED),
    ("granite", '<tool_call>[\n  {\n    "name": "ping",\n    "arguments": {}\n  }\n]', "", PINGED),
    (
        "kimi_k2",
        "<|tool_call_begin|> a.b:12 <|tool_call_argument_begin|> <|tool_call_end|>",
        "",
        [("a.b", "{}")],
    ),
    (
        "deepseek_v31",
        '<｜tool▁call▁begin｜>note<｜tool▁sep｜>{"a": 1}, "b": 2}<｜tool▁call▁end｜>',
        "",
        note('{"a": 1}, "b": 2}'),
    ),
    (
        "deepseek_v3",
        '<｜tool▁call▁begin｜>function<｜tool▁sep｜>note\n```json\n{"a": "```"\n```<｜tool▁call▁end｜>',
        "",
        note('{"a": "```"'),
    ),
    ("qwen3_coder", "<function=note>\n<parameter=count>\n2\n</parameter>\n" + END, "", note('{"count": 2}')),
    (
        "qwen3_coder",
        QWEN + "<parameter=text>\na\n<parameter=count>\n2\n" + END,
        "",
        note('{"text": "a", "count": 2}'),
    ),
    (
        "qwen3_coder",
        QWEN + "<parameter=text>\na\n<parameter=x>\n</function>\n</parameter>\n" + END,
        "",
        note('{"text": "a\\n<parameter=x>\\n</function>"}'),
    ),
    ("qwen3_coder", QWEN + "<parameter=unlisted>\n2\n</parameter>", "", note('{"unlisted": "2"}')),
    ("qwen3_coder", QWEN + '{"count": 2}\n' + END, "", note('{"count": 2}')),
    ("qwen3_coder", QWEN + "Oslo" + END, "", note("Oslo")),
    ("mimo", QWEN + "<parameter=text>\na\n</parameter>" + END, "", note('{"text": "\\na\\n"}')),
    ("glm47", "<tool_call>other</tool_call>", "", [("other", "{}")]),
    ("glm47", "<tool_call>ping", "", PINGED),
    (
        "k2_horizon",
        "<ifm|tool_calls><ifm|tool_call>note\n<ifm|arg_key>count</ifm|arg_key>\n<ifm|arg_type>integer"
        "</ifm|arg_type>\n<ifm|arg_value>2</ifm|arg_value></ifm|tool_call></ifm|tool_calls>",
        "",
        note('{"count": 2}'),
    ),
    (
        "minimax_m2",
        "<minimax:tool_call><invoke name='note'><parameter name=count>2</parameter></invoke>And"
        "<invoke name=ping></invoke></minimax:tool_call>",
        "And",
        [*note('{"count": 2}'), *PINGED],
    ),
    (
        "deepseek_v4",
        'Hi\n\n\n<｜DSML｜tool_calls><｜DSML｜invoke name="note">'
        '<｜DSML｜parameter name="text" string="false">'
        '2</｜DSML｜parameter><｜DSML｜parameter name="count" string="true">2</｜DSML｜parameter>',
        "Hi\n",
        note('{"text": 2, "count": "2"}'),
    ),
    (
        "minicpm5",
        '<function name="note"><param name="text"><![CDATA[</param></function>]]></param></function>',
        "",
        note('{"text": "</param></function>"}'),
    ),
    (
        "minimax_m3",
        f'{M3}<tool_call>{M3}<invoke name="note">{M3}<x>\n{M3}<item>1{M3}</item>\n{M3}</x>',
        "",
        note('{"x": ["1"]}'),
    ),
    (
        "kimi_k3",
        "<|close|>response<|sep|><|open|>tools<|sep|>"
        '<|open|>call tool="a&amp;b" index="1"<|sep|><|open|>json '
        'type="object"<|sep|>{"a": 1}<|close|>json<|sep|><|close|>call<|sep|>',
        "",
        [("a&b", '{"a": 1}')],
    ),
    (
        "pythonic",
        "[\n note(a=(1, +2,), b=null, c={1: .5}, d=0x1F,),\n]Done",
        "Done",
        note('{"a": [1, 2], "b": null, "c": {"1": 0.5}, "d": 31}'),
    ),
    (
        "pythonic",
        r"""[note(a='\x41\u00e9\N{DEGREE SIGN}\101\d\ud800', b=r'\n\'', c='''it's''')]""",
        "",
        note(r"""{"a": "Aé°A\\d\ud800", "b": "\\n\\'", "c": "it's"}"""),
    ),
    ("pythonic", "[note(count=__import__)]", "", note('{"count": __import__}')),
    ("pythonic", "<|python_start|>[other()]<|python_end|>", "", [("other", "{}")]),
    ("lfm2", "<|tool_call_start|>[note(count=1<|tool_call_end|>Hi", "Hi", note('{"count": 1')),
    (
        "gemma4",
        '<|tool_call>call:note{a b:<|"|>"\\<|"|>}<tool_call|><|tool_response>',
        "",
        note('{"a b": "\\"\\\\"}'),
    ),
    (
        "functiongemma",
        "<start_function_call>call:note{count:<escape>2<escape>,text:<escape>2<escape>}",
        "",
        note('{"count": 2, "text": "2"}'),
    ),
    (
        "openai",
        ' to=functions.note<|channel|>analysis json<|message|>{"a": "<|end|>"}',
        "",
        note('{"a": "<|end|>"}'),
    ),
    ("openai", "Hi <|channel|>commentary to=functions.ping<|message|><|call|>", "Hi ", PINGED),
    ("openai", '<|channel|>analysis to=browser.search<|message|>{"query": "a"}<|call|>', "", []),
    (
        "openai",
        "<|channel|>commentary<|message|>A.<|end|>\n<|start|>assistant<|channel|>final<|message|> B",
        "A. B",
        [],
    ),
]
NO_CALLS = [
    (
        "hermes",
        'Write <tool_call> and then JSON. <tool_call>{"a": 1}</tool_call> <tool_call>{"name": 3}</tool_call>',
    ),
    ("hermes", '<tool_call>\n{"name": "no'),
    ("hermes", '<tool_call>{"name": "\\ud800"}</tool_call> </tool_call>'),
    ("llama3_json", '{"name": "Ada", "parameters": {}} {"name": "note"} {"name": "note", "age": 3} {a}'),
    ("llama3_json", '{"example": {"name": "ping", "parameters": {}}}'),
    ("phi4_mini_json", 'functools.partial, functools[0] and functools [{"name": "ping"}]'),
    ("mistral", "[TOOL_CALLS] comes first. [TOOL_CALLS][]"),
    ("pythonic", "[other(a=1)] [note](https://example.org) [note (see below)] [notes(1)] [1, 2] [note"),
    ("glm45", "It opens with <tool_call>.\nUse <tool_call> tags\nor <tool_call>\nThen\nstop."),
    ("qwen3_coder", "Use <tool_call> then <function=NAME> and <parameter=KEY>."),
    ("deepseek_v32", "A\n\n<｜DSML｜function_calls> opens it.\n\n"),
    ("openai", "to be or not"),
]
CUT_OFF = [
    ("hermes", '<tool_call>{"name": "note", "argu', ""),
    ("hermes", '<tool_call>{"name": "note", "arguments": {"a": "b\\', '{"a": "b\\'),
    ("hermes", '<tool_call>{"name": "note", "arguments": {}}\n</tool_c', "{}"),
    ("qwen3_coder", QWEN, ""),
    ("qwen3_coder", QWEN + "<parameter=cou", '{"cou'),
    ("qwen3_coder", QWEN + "<parameter=rows>\n[[1", '{"rows": [[1'),
    ("qwen3_coder", QWEN + "<parameter=count>\n1\n</parameter>\n", '{"count": 1'),
    ("pythonic", "[note(count=1, rows=[[2,", '{"count": 1, "rows": [[2,'),
    ("openai", "<|channel|>commentary to=functions.note <|constr", ""),
]
DRAFT = hermes('{"name": "note", "arguments": {"text": "</think>"}}')
REASONING = [
    ("\n<think>\n\n a\n\nb \n\n</think> \n\nc \n", " a\n\nb ", "c \n", 0),
    ("<think> \n </think>", "", "", 0),
    ("<think>a</think>b<think>c</think>", "a", "b<think>c</think>", 0),
    ("\nThe tag <think> ends with </think>.", "", "\nThe tag <think> ends with </think>.", 0),
    ("<think>never closed</thi", "never closed</thi", "", 0),
    (f"<think>a {PING}\n</think>b", f"a {PING}", "b", 0),
    (f"<think>a {PING} or not", f"a {PING} or not", "", 0),
    (f"<think>a\n{PING}\n{PING}\n", "a", "", 2),
    (f"<think>{DRAFT} no</think>{PING}", f"{DRAFT} no", "", 1),
    (f"<think>{DRAFT}", "", "", 1),
    (
        '<think><tool_call>{"name": "note", "arguments": {"a</think>b',
        '<tool_call>{"name": "note", "arguments": {"a',
        "b",
        0,
    ),
    ("<think>a <tool_call> b</think>c", "a <tool_call> b", "c", 0),
]
TYPES = [
    ({"type": "string"}, "null", '"null"'),
    ({"type": ["string", "null"]}, "NULL", "null"),
    ({"type": ["string", "null"]}, "nullable", '"nullable"'),
    ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "12", "12"),
    ({"oneOf": [{"type": "string"}, {"type": "integer"}]}, "012", '"012"'),
    ({"enum": [1, "a"]}, "1", "1"),
    ({"enum": ["1", "2"]}, "1", '"1"'),
    ({"$ref": "#/$defs/count"}, " 3 ", "3"),
    ({"$ref": "#/properties/value"}, "3", '"3"'),
    ({"type": "integer"}, "9" * 4301, "9" * 4301),
    ({"type": "integer"}, "2.5", '"2.5"'),
    ({"type": "number"}, "0.10000000000000000001", "0.10000000000000000001"),
    ({"type": "number"}, "NaN", '"NaN"'),
    ({"type": "number"}, "1e999", '"1e999"'),
    ({"type": "boolean"}, "True", "true"),
    ({"type": "boolean"}, "yes", '"yes"'),
    ({"type": "object"}, "{'k': (None, True)}", '{"k": [null, true]}'),
    ({"type": "object"}, "[1]", '"[1]"'),
    ({"type": "array"}, "[NaN]", '"[NaN]"'),
    ({"type": "array"}, "[" * 1500, json.dumps("[" * 1500)),
    ({"type": [{}], "anyOf": 3, "enum": 4, "$ref": 5}, "3", '"3"'),
]


@pytest.mark.parametrize(("parser", "text", "content", "calls"), CALLS)
def test_calls(parser, text, content, calls):
    assert seen(parse(parsing(parser), text)) == (content, calls)


@pytest.mark.parametrize(("parser", "text"), NO_CALLS)
def test_what_leads_to_no_name_is_content_verbatim(parser, text):
    assert seen(parse(parsing(parser), text)) == (text, [])


@pytest.mark.parametrize(("parser", "text", "arguments"), CUT_OFF)
def test_a_call_that_is_cut_off_stays_a_call(parser, text, arguments):
    result = parse(parsing(parser), text, "length")
    assert seen(result) == ("", note(arguments))
    assert (result["finish_reason"], result["malformed"]) == ("length", arguments != "{}")


@pytest.mark.parametrize(("text", "reasoning", "content", "calls"), REASONING)
def test_reasoning(text, reasoning, content, calls):
    result = parse(parsing("hermes", "qwen3"), text)
    assert (result["reasoning"], result["content"], len(result["tool_calls"])) == (reasoning, content, calls)


def test_a_draft_that_the_token_limit_ends_stays_reasoning():
    result = parse(parsing("hermes", "qwen3"), f"<think>{PING}", "length")
    assert (result["reasoning"], result["tool_calls"]) == (PING, [])


@pytest.mark.parametrize(
    ("parser", "draft", "call"),
    [
        ("hermes", '<tool_call>{"name": "note", "arguments": {"a', PING),
        ("qwen3_coder", QWEN + "<parameter=text>\nno", QWEN + "<parameter=text>\nyes\n</parameter>\n" + END),
    ],
)
def test_a_draft_that_is_given_up_does_not_swallow_the_real_call(parser, draft, call):
    result = parse(parsing(parser, "qwen3"), f"<think>{draft}</think>So.{call}")
    assert (result["reasoning"], result["content"]) == (draft, "So.")
    assert result["tool_calls"] == parse(parsing(parser), call)["tool_calls"]


def test_without_tools_a_call_frame_is_text():
    call = "<|start|>assistant<|channel|>commentary to=functions.ping<|message|>{}<|call|>"
    result = parse(parsing("openai", tools=[]), "<|channel|>analysis<|message|>Why.<|end|>" + call)
    assert (result["reasoning"], seen(result)) == ("Why.", (call, []))


def test_minimax_oddities():
    assert parse(parsing(None, "minimax_m3"), "</mm:think>Hi")["content"] == "Hi"
    appended = parsing(None, "minimax-append-think", starts_in_reasoning=True)
    assert parse(appended, "a</think>b")["content"] == "<think>a</think>b"


@pytest.mark.parametrize(("schema", "text", "expected"), TYPES, ids=range(len(TYPES)))
def test_values_are_typed_by_the_schema(schema, text, expected):
    tool = Tool(
        name="note", parameters={"properties": {"value": schema}, "$defs": {"count": {"type": "integer"}}}
    )
    call = f"{QWEN}<parameter=value>\n{text}\n</parameter>\n{END}"
    assert seen(parse(parsing("qwen3_coder", tools=[tool]), call, splits=())) == (
        "",
        note(f'{{"value": {expected}}}'),
    )


@pytest.mark.parametrize(
    ("text", "stop", "content", "reason"),
    [
        (f"<think>a</think>\n\nb{PING}\n\n{PING}", ["\n\n", ""], "b", "tool_calls"),
        (f"ST{PING}OP", ["STOP"], "STOP", "tool_calls"),
        (f"{PING}aSTOPb{PING}", ["STOP"], "a", "stop"),
        ("a<tool_", ["<to"], "a", "stop"),
        ("a.*b", [".*"], "a", "stop"),
    ],
)
def test_stop_strings_see_only_visible_content(text, stop, content, reason):
    result = parse(parsing("hermes", "qwen3", stop=stop), text)
    assert (result["content"], result["finish_reason"]) == (content, reason)


@pytest.mark.parametrize(
    ("parser", "text", "held", "why"),
    [
        ("hermes", "a <tool_", "<tool_", "marker"),
        ("hermes", "a <tool_x", "", ""),
        ("hermes", 'a <tool_call>\n{"name": "pi', '<tool_call>\n{"name": "pi', "call"),
        ("hermes", "a STO", "STO", "stop string"),
        ("hermes", "<think>a\n\n", "\n\n", "layout"),
        ("hermes", f"<think>a {PING}", PING, "inside reasoning"),
        ("pythonic", "a [3", "", ""),
        ("pythonic", "a [no", "[no", "call"),
        ("llama3_json", '{"answer": "a long', "", ""),
        ("llama3_json", '{"name": "Ad', "", ""),
        ("qwen3_coder", QWEN + "<parameter=count>\n12", "12", "type"),
        ("qwen3_coder", QWEN + "<parameter=cursor>\nabc", "", ""),
    ],
)
def test_the_jail_holds_only_what_is_undecided(parser, text, held, why):
    machine = TextMachine(parsing(parser, "qwen3", stop=["STOP"]))
    for character in text:
        machine.feed(character)
    assert machine.held() == held and why in machine.why_holding()


def test_call_ids_follow_the_family_and_the_seed():
    def first_id(parser, text, seed="a", **fields):
        return TextMachine(parsing(parser, **fields), seed).feed(text)[0][1]["id"]

    assert first_id("hermes", PING) == first_id("hermes", PING) != first_id("hermes", PING, "b")
    mistral = first_id("mistral", "[TOOL_CALLS]ping[ARGS]")
    assert len(mistral) == 9 and mistral.isascii() and mistral.isalnum()
    kimi = "<|tool_call_begin|>functions.ping:0<|tool_call_argument_begin|>"
    assert first_id("kimi_k2", kimi, earlier_calls=4) == "functions.ping:4"
