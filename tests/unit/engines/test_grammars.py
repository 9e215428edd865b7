"""Every family's grammar admits its calls and no wrong ones, and the parsers read what it admits."""

import json
import random

import jsonschema
import pytest

from tailrace_agents.backends.base import Refusal
from tailrace_agents.grammar import StructuralTags
from tailrace_pipeline.text import parse_text
from tailrace_runtime import formats
from tailrace_schemas.records.job import Constraint, Parsing, Tool
from tests.harness.programs import needs
from tests.unit.engines.grammars import Family, write_calls

BOOKING = {
    "type": "object",
    "properties": {
        "note": {"type": "string"},
        "city": {"type": "string"},
        "nights": {"type": "integer", "minimum": 1, "maximum": 30},
        "board": {"enum": ["none", "half", "full"]},
        "day": {"type": "string", "format": "date"},
        "code": {"type": "string", "pattern": "^[A-Z]{2}[0-9]$"},
        "pets": {"type": "boolean"},
        "guests": {"type": "array", "items": {"$ref": "#/$defs/Guest"}, "minItems": 1, "maxItems": 2},
    },
    "required": ["city", "nights"],
    "additionalProperties": False,
    "$defs": {
        "Guest": {
            "type": "object",
            "properties": {"who": {"type": "string", "minLength": 1, "maxLength": 5}},
            "required": ["who"],
        }
    },
}
TOOLS = [Tool(name="book", parameters=BOOKING, strict=True), Tool(name="ping"), Tool(name="book_more")]
SHORT = {"city": "Oslo", "nights": 2}
FULL = {
    "note": 'a < b && "c"\n\tü ☃',
    **SHORT,
    "board": "half",
    "day": "2028-02-29",
    "code": "AB1",
    "pets": True,
    "guests": [{"who": "Ada"}, {"who": "Bo"}],
}
WRONG = [
    ("fly", {}),
    ("ping", {"city": "Oslo"}),
    ("book", {"city": "Oslo"}),
    ("book", SHORT | {"nights": 31}),
    ("book", SHORT | {"nights": "two"}),
    ("book", SHORT | {"board": "all"}),
    ("book", SHORT | {"day": "today"}),
    ("book", SHORT | {"code": "A1"}),
    ("book", SHORT | {"extra": 1}),
    ("book", SHORT | {"guests": [{"who": "Adelheid"}]}),
    ("book", SHORT | {"guests": [{"who": "A"}] * 3}),
]
ANSWER = {"type": "object", "properties": {"sum": {"type": "integer"}}, "required": ["sum"]}
every_family = pytest.mark.parametrize("row", formats.tool_formats(), ids=lambda row: row.name)


@pytest.fixture(params=["llguidance", "xgrammar"])
def library(request):
    needs(request.param)
    return request.param


def parse(family, text, **options):
    card = family.card
    parsing = Parsing(
        tool_parser=card.tool_parser, reasoning_parser=card.reasoning_parser, tools=TOOLS, **options
    )
    result = parse_text(parsing, [text])
    result["calls"] = [(call["name"], json.loads(call["arguments"])) for call in result["tool_calls"]]
    return result


@every_family
def test_a_required_call(library, row):
    family = Family(library, row.name, "qwen3")
    thinking = formats.reasoning_in_force("qwen3", row.name)
    grammar = family.grammar(Constraint(tools=TOOLS, require_call=True))
    turns = [[("book", FULL)], [("ping", {})], [("book_more", {})]]
    turns += [[("book", SHORT), ("ping", {})]] if row.parallel else []
    for calls in turns:
        for lead in ("", f"{thinking.open}Hm, 1 < 2.{thinking.close}"):
            text = lead + write_calls(row, calls)
            assert grammar.accepts(text), text
            assert parse(family, text)["calls"] == calls
    for text in [
        "",
        "No.",
        " " * 9 + write_calls(row, turns[1]),
        *(write_calls(row, [call]) for call in WRONG),
    ]:
        assert not grammar.accepts(text), text


@every_family
def test_whatever_a_grammar_admits_is_read_as_valid_calls(library, row):
    family = Family(library, row.name, "qwen3")
    grammar = family.grammar(Constraint(tools=TOOLS, require_call=True))
    seeded = random.Random(row.name)
    texts = [text for _ in range(8) if (text := grammar.walk(seeded))]
    assert len(texts) >= 3
    for text in texts:
        result = parse(family, text)
        assert result["calls"] and not result["content"].strip(), text
        for name, arguments in result["calls"]:
            assert name in ("book", "ping", "book_more"), text
            schema = BOOKING if name == "book" else {"const": {}}
            assert jsonschema.Draft202012Validator(schema).is_valid(arguments), text


@every_family
def test_an_optional_call_to_one_tool(library, row):
    """Here markers are spelt letter by letter."""
    family = Family(library, row.name, special=False)
    thinking = formats.reasoning_in_force(None, row.name)
    grammar = family.grammar(Constraint(tools=TOOLS[:1], parallel_calls=False))
    prose = (thinking.answer_open if thinking else "") + "No need: [1] < {2}."
    call = write_calls(row, [("book", SHORT)])
    assert grammar.accepts(prose)
    assert grammar.accepts(call)
    if not row.bare:
        ending = thinking.close if thinking and thinking.frames else ""
        assert grammar.accepts(prose + ending + call)
        assert parse(family, prose + ending + call)["calls"] == [("book", SHORT)]
        assert not grammar.accepts(write_calls(row, [("ping", {})]))
    assert not grammar.accepts(write_calls(row, [("book", {"city": "Oslo"})]))
    assert not grammar.accepts(write_calls(row, [("book", SHORT)] * 2))


@pytest.mark.parametrize(
    ("name", "opener"), [("gemma4", "<|tool_call>"), ("glm45", "<tool_call>"), ("mistral", "[TOOL_CALLS]")]
)
def test_free_text_cannot_be_a_wrong_call_without_its_opener(library, name, opener):
    grammar = Family(library, name).grammar(Constraint(tools=TOOLS))
    assert grammar.accepts("Give me a call: book it.")
    call = write_calls(formats.tool_format(name), [("book", {"city": "Oslo"})])
    assert not grammar.accepts(call.removeprefix(opener))


@every_family
def test_a_json_answer_or_a_call(library, row):
    family = Family(library, row.name)
    thinking = formats.reasoning_in_force(None, row.name)
    grammar = family.grammar(Constraint(tools=TOOLS[:2], json_schema=ANSWER))
    opening = thinking.answer_open if thinking else ""
    assert grammar.accepts(write_calls(row, [("book", SHORT)]))
    assert grammar.accepts(opening + '{"sum": 3}')
    assert parse(family, opening + '{"sum": 3}')["content"] == '{"sum": 3}'
    assert not grammar.accepts(opening + "Three.")


@pytest.mark.parametrize("row", formats.reasoning_formats(), ids=lambda row: row.name)
def test_there_is_room_for_reasoning(library, row):
    family = Family(library, "hermes", row.name)
    answer = f'{row.answer_open}{{"sum": 3}}{row.answer_close}'
    rest = f"Add {{them}}.{row.close}{answer}"

    free = family.grammar(Constraint(json_schema=ANSWER))
    assert free.accepts(answer)
    assert free.accepts(row.open + rest)
    assert not free.accepts(f"{row.open}Never closed.")
    if row.splits:
        result = parse(family, row.open + rest)
        assert (result["reasoning"], result["content"]) == ("Add {them}.", '{"sum": 3}')

    opened = family.grammar(Constraint(json_schema=ANSWER, starts_in_reasoning=True))
    assert opened.accepts(rest)
    assert not opened.accepts('{"sum": 3}')
    for closed in ({"may_reason": False}, {"chat": False}):
        grammar = family.grammar(Constraint(json_schema=ANSWER, **closed))
        assert grammar.accepts('{"sum": 3}')
        assert not grammar.accepts(row.open + rest)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("lfm2", "<|tool_call_start|>[book(city='Oslo', nights=2, board='half')]<|tool_call_end|>"),
        (
            "functiongemma",
            "<start_function_call>call:book{city:<escape>Oslo<escape>,nights:<escape>2<escape>,"
            "board:<escape>half<escape>}<end_function_call>",
        ),
        (
            "glm45",
            "\n<think></think>\n<tool_call>book\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>"
            "<arg_key>nights</arg_key>\n<arg_value>2</arg_value>\n<arg_key>board</arg_key>\n"
            "<arg_value>half</arg_value>\n</tool_call>",
        ),
    ],
)
def test_other_spellings_that_models_are_taught(library, name, text):
    family = Family(library, name, "glm45")
    assert family.grammar(Constraint(tools=TOOLS, require_call=True)).accepts(text)
    result = parse(family, text)
    assert (result["content"], result["calls"]) == ("", [("book", SHORT | {"board": "half"})])


def test_whitespace_is_bounded(library):
    grammar = Family(library, "hermes", "qwen3").grammar(Constraint(json_schema={"type": "object"}))
    pieces = ["<think>", "</think>", "{", '"a"', ":", "[", "1", ",", "2", "]", "}"]
    assert grammar.accepts('<think></think>\n\n{"a": [1,\n    2]}')
    for place in (0, *range(2, len(pieces) + 1)):
        for blank in " \n":
            assert not grammar.accepts("".join([*pieces[:place], blank * 20, *pieces[place:]]))


TREE = {"properties": {"kids": {"type": "array", "items": {"$ref": "#"}}}, "required": ["kids"]}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({}, [1, "a", {"b": [None]}], []),
        (TREE, [{"kids": [{"kids": []}]}], [{"kids": [{}]}]),
        ({"type": ["string", "null"], "minLength": 2}, ["ab", None], ["a", 1]),
        ({"type": "integer", "multipleOf": 5}, [15], [16]),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 1.5}, [0.5, 1.5], [0, 2]),
        ({"type": "string", "pattern": "^ab"}, ["ab", "abc"], ["cab"]),
        ({"type": "string", "pattern": "@"}, ["@", "a@b"], ["ab"]),
        ({"type": "string", "pattern": "^a$|^b$"}, ["a", "b"], ["ab"]),
        ({"type": "string", "enum": ["a", 1]}, ["a"], [1]),
        ({"type": "string", "format": "our-own"}, ["x"], [1]),
        ({"type": "object", "required": ["a"]}, [{"a": 1}], [{}]),
        ({"additionalProperties": {"type": "integer"}}, [{"a": 1}, {}], [{"a": "b"}]),
        ({"prefixItems": [{"type": "integer"}, {"const": "x"}]}, [[1, "x"]], [[1, 2]]),
        ({"oneOf": [{"type": "integer"}, {"type": "null"}]}, [1, None], ["a"]),
        (
            {"allOf": [ANSWER, {"properties": {"b": {"const": 1}}, "required": ["b"]}]},
            [{"sum": 1, "b": 1}],
            [{"sum": 1}],
        ),
        (
            {"properties": {"a": {}, "b": {}}, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
            [{"b": 1}],
            [{}],
        ),
        ({"properties": {"not": {"const": 1}, "$ref": {"const": 2}}}, [{"not": 1, "$ref": 2}], [{"not": 2}]),
        (
            {
                "$schema": "http://json-schema.org/draft-04/schema#",
                "type": "integer",
                "minimum": 1,
                "exclusiveMinimum": True,
            },
            [2],
            [1],
        ),
    ],
)
def test_schemas(library, schema, good, bad):
    grammar = Family(library, "hermes").grammar(Constraint(json_schema=schema))
    assert [value for value in good + bad if grammar.accepts(json.dumps(value))] == good


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "deepseek_v4", "minimax_m3", "pythonic", "gemma4"])
def test_recursive_and_free_arguments(library, name):
    row = formats.tool_format(name)
    tools = [Tool(name="tree", parameters=TREE, strict=True), Tool(name="any", parameters={"type": "object"})]
    grammar = Family(library, name).grammar(Constraint(tools=tools, require_call=True))
    assert grammar.accepts(write_calls(row, [("tree", {"kids": [{"kids": [{"kids": []}]}]})]))
    assert grammar.accepts(write_calls(row, [("any", {"a": "b", "c": [1, 2]})]))
    assert not grammar.accepts(write_calls(row, [("tree", {"kids": [{"cats": []}]})]))


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"type": "nope"}, "not a valid JSON Schema: at $.type"),
        ({"type": "array", "uniqueItems": True}, "`uniqueItems` cannot be enforced"),
        ({"not": {"type": "string"}}, "`not` cannot be enforced"),
        ({"$ref": "other.json"}, "does not point into the schema"),
        ({"$ref": "#/$defs/gone"}, "does not point into the schema"),
        ({"$ref": "#"}, "stands for itself"),
        ({"allOf": [{"$ref": "#"}], "type": "object"}, "nested too deeply"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "cannot be used"),
        ({"type": "string", "pattern": "(a"}, "cannot be used"),
        ({"type": "array", "minItems": 10**9}, "more than 10,000 items"),
        ({"type": "string", "pattern": "^(b|(a{999})){999}$"}, "more than 10,000 times"),
        (nested(40), "nested too deeply"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(library, schema, reason):
    with pytest.raises(Refusal, match=reason.replace("$", r"\$")) as refused:
        Family(library, "hermes").grammar(Constraint(json_schema=schema))
    assert (refused.value.failure.status, refused.value.failure.param) == (400, "response_format")


@pytest.mark.parametrize(
    ("awkward", "value"),
    [({"type": "array", "uniqueItems": True}, [1, 1]), ({"type": "string", "pattern": r"(a)\1("}, "b")],
)
def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(library, awkward, value):
    family, schema = Family(library, "hermes"), {"type": "object", "properties": {"a": awkward}}
    lax = family.grammar(Constraint(tools=[*TOOLS, Tool(name="odd", parameters=schema)], require_call=True))
    hermes = formats.tool_format("hermes")
    assert lax.accepts(write_calls(hermes, [("odd", {"a": value})]))
    assert not lax.accepts(write_calls(hermes, [("book", {})]))
    with pytest.raises(Refusal, match="the tool 'odd'"):
        family.grammar(Constraint(tools=[*TOOLS, Tool(name="odd", parameters=schema, strict=True)]))


def test_a_tool_that_is_not_strict_loses_only_what_is_nested_too_deeply(library):
    tool, row = (
        mail_tool({"type": "array", "items": nested(40), "maxItems": 1}),
        formats.tool_format("hermes"),
    )
    grammar = Family(library, "hermes").grammar(Constraint(tools=[tool], require_call=True))
    for to, is_right in (([[]], True), ([[], []], False)):
        call = ("mail", {"to": to, "copies": [{"to": [], "n": 1}], "code": "AB1"})
        assert grammar.accepts(write_calls(row, [call])) == is_right


def mail_tool(to, **fields):
    """The schema `to` stands at the top, in a list of objects, and behind a reference."""
    copy = {"properties": {"to": {"$ref": "#/$defs/to"}, "n": {"type": "integer"}}, "required": ["to", "n"]}
    properties = {"to": to, "copies": {"items": copy}, "code": BOOKING["properties"]["code"]}
    parameters = {"properties": properties, "required": list(properties), "$defs": {"to": to}}
    return Tool(name="mail", parameters=parameters, **fields)


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "gemma4"])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "pattern": r"^(?!\.)[a-z.]+@[a-z.]+$", "maxLength": 3}, "A", "a@bc"),
        ({"type": "string", "pattern": "^(?=a)a$", "format": "date"}, "2028-02-29", "a"),
        ({"type": "string", "pattern": "^(?<!a)b$", "minLength": 2}, "cc", "b"),
        ({"type": "string", "pattern": r"^(a)\1$", "maxLength": 1}, "b", "aa"),
        ({"type": "string", "pattern": "^a{20000}$", "maxLength": 1}, "b", "bb"),
        ({"type": "string", "minLength": 20_000, "pattern": "^a$"}, "a", "b"),
        ({"type": "array", "minItems": 20_000, "items": {"type": "integer"}}, [1], [True]),
        ({"type": "integer", "minimum": 5, "maximum": 1}, 6, 2),
        ({"type": "integer", "enum": ["a"]}, 1, "a"),
        ({"type": "integer", "$ref": "other.json"}, 1, "a"),
        ({"type": "integer", "allOf": [{"$ref": "#/$defs/to"}]}, 1, "a"),
        ({"type": "integer", "allOf": [False]}, 1, "a"),
        ({"type": "array", "items": nested(5), "maxItems": 1, "uniqueItems": True}, [[]], [[], []]),
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_tool_that_is_not_strict_loses_only_what_cannot_be_enforced(library, name, schema, good, bad):
    family, row = Family(library, name), formats.tool_format(name)
    grammar = family.grammar(Constraint(tools=[mail_tool(schema)], require_call=True))
    right = {"to": good, "copies": [{"to": good, "n": 1}], "code": "AB1"}
    assert grammar.accepts(write_calls(row, [("mail", right)]))
    for wrong in ({"to": bad}, {"copies": [{"to": bad, "n": 1}]}, {"copies": [{"to": good}]}, {"code": "A"}):
        assert not grammar.accepts(write_calls(row, [("mail", right | wrong)])), wrong
    with pytest.raises(Refusal, match="the tool 'mail'"):
        family.grammar(Constraint(tools=[mail_tool(schema, strict=True)], require_call=True))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "integer", "enum": [1, 10**30]}, 10**30, "a"),
        (
            {"type": "object", "patternProperties": {"^x": {"const": 1}}, "additionalProperties": False},
            {"x": 1},
            1,
        ),
    ],
)
def test_a_keyword_that_is_left_out_does_not_rule_out_right_values(library, schema, good, bad):
    tool, row = Tool(name="odd", parameters={"properties": {"a": schema}}), formats.tool_format("hermes")
    grammar = Family(library, "hermes").grammar(Constraint(tools=[tool], require_call=True))
    assert [grammar.accepts(write_calls(row, [("odd", {"a": a})])) for a in (good, bad)] == [True, False]


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder"])
@pytest.mark.parametrize("pattern", [r"^\p{Greek}+$", "^(?i)greek$"])
def test_an_upstream_is_not_sent_a_pattern_that_only_llguidance_reads(name, pattern):
    tools = [mail_tool({"type": "string", "pattern": pattern})]
    built = StructuralTags(Family("llguidance", name).card).build(Constraint(tools=tools, require_call=True))
    assert "greek" not in built["structural_tag"].lower() and "copies" in built["structural_tag"]


@pytest.mark.parametrize(
    ("limits", "good"),
    [
        ({"maxLength": 5}, "a é☃🧭"),
        ({"minLength": 1}, "a"),
        ({"minLength": 1, "maxLength": 200}, "a" * 200),
        ({"maxLength": 100_000}, "a"),
        ({"pattern": "é"}, "café ☃"),
        ({"pattern": r"^[\s\w\u4e00-\u9fa5é-]+$"}, "a 水-é"),
        ({"pattern": r"^[^[\]]{1,200}$"}, "a" * 200),
        ({"pattern": r"\A[ -~]{0,200}\z"}, "a !#[]~"),
        ({"pattern": r'^\S*"\\\t$'}, 'a"\\\t'),
        ({"format": "email"}, "a.b+c@example.org"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_string_with_limits_is_always_valid_json(library, limits, good):
    schema = {"type": "string"} | limits
    grammar = Family(library, "hermes").grammar(
        Constraint(json_schema={"properties": {"a": {"items": schema}}})
    )
    written = json.dumps(good, ensure_ascii=False)[1:-1]
    assert grammar.accepts(f'{{"a": ["{written}"]}}')
    assert not grammar.accepts(r'{"a": ["\"\x\"@example.org"]}')
    for raw in '\t\n\x00\x1f"':
        for text in (raw, raw + written, raw + written[1:], written + raw):
            assert not grammar.accepts(f'{{"a": ["{text}"]}}'), text


@pytest.mark.parametrize(
    ("constraint", "good", "bad"),
    [
        ({"regex": r"^(a/b|\$[0-9]+)$"}, ["a/b", "$12"], ["a", " a/b"]),
        ({"regex": "x\n[^^]"}, ["x\ny"], ["x\n^"]),
        ({"choice": ["a", "ab", "", 'ü"\\\n']}, ["a", "ab", "", 'ü"\\\n'], ["b"]),
        ({"grammar": 'root ::= "(" root ")" | "x"'}, ["((x))"], ["(x"]),
        ({"grammar": 'start: "(" start ")" | "x"'}, ["((x))"], ["(x"]),
    ],
)
def test_other_answers_also_leave_room_for_reasoning(library, constraint, good, bad):
    grammar = Family(library, "hermes", "qwen3").grammar(Constraint(**constraint))
    assert [text for text in good + bad if grammar.accepts(text)] == good
    assert grammar.accepts(f"<think>Hm.</think>\n\n{good[0]}")


@pytest.mark.parametrize(
    "constraint",
    [
        {"choice": []},
        {"grammar": " "},
        {"regex": "a", "choice": ["a"]},
        {"require_call": True},
        {"regex": "a\\"},
        {"regex": "(?!a)[ab]"},
    ],
    ids=str,
)
def test_a_senseless_constraint_is_refused(library, constraint):
    with pytest.raises(Refusal):
        Family(library, "hermes").grammar(Constraint(**constraint))


def test_calls_need_a_tool_format():
    card = Family("llguidance", "hermes").card.model_copy(update={"tool_parser": None})
    with pytest.raises(Refusal, match="--tool-call-parser"):
        StructuralTags(card).build(Constraint(tools=TOOLS, require_call=True))


def test_many_tools(library):
    tools = [Tool(name=f"tool_{number}", parameters=BOOKING) for number in range(128)]
    grammar = Family(library, "qwen3_coder").grammar(Constraint(tools=tools, require_call=True))
    assert grammar.accepts(write_calls(formats.tool_format("qwen3_coder"), [("tool_127", FULL)]))
