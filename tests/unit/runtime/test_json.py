"""The one policy for JSON, and the one way to check a schema and follow its references."""

import json
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace_agents.grammar.schemas import simplify
from tailrace_pipeline.text import parse_text
from tailrace_runtime.encoding import json_size as extent
from tailrace_runtime.encoding.json_references import resolve
from tailrace_runtime.encoding.json_schema import schema_fault
from tailrace_runtime.encoding.json_values import dumps, loads, well_formed
from tailrace_runtime.encoding.records import decode, encode
from tailrace_schemas.records.job import Parsing, Tool

SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(10**40), 10**40),
    st.floats(allow_nan=False, allow_infinity=False),
    st.text('a1"\\[{,.é🌊'),
)
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text('a"\\]'), inner))


@settings(derandomize=True, max_examples=200, deadline=None)
@given(VALUES)
def test_values_are_written_and_read_as_the_standard_library_has_them(value):
    assert repr(loads(json.dumps(value).encode())) == repr(json.loads(dumps(value))) == repr(value)


@pytest.mark.parametrize("number", [2**64, -(2**63) - 1, 10**30 + 1])
def test_a_record_keeps_every_digit(number):
    assert repr(decode(encode({"v": 1, "n": number}))["n"]) == repr(number)


@pytest.mark.parametrize("text", ["NaN", "-Infinity", "1e999", "9" * 400])
@pytest.mark.parametrize("beside", ["0", "1" * 20, '"\\ud800"'])
def test_what_no_double_holds_is_refused(text, beside):
    with pytest.raises(ValueError):
        loads(f"[{beside}, {text}]".encode())


def test_half_a_surrogate_pair_is_replaced_and_a_whole_one_kept():
    assert loads(b'{"\\udc00": "\\ud83d \\ud83c\\udf0a"}') == {"\ufffd": "\ufffd 🌊"}
    assert dumps(["\ud83d"]) == '["\ufffd"]'.encode()
    across_slices = "a" * 65535
    assert well_formed(across_slices + "\ud83c\udf0a\ud83c") == across_slices + "🌊\ufffd"


def test_references_are_followed_only_to_schemas_within():
    schema = {"$id": "urn:x", "title": "ab", "$defs": {"a b/c": {"type": "null"}}, "anyOf": [True]}
    assert resolve(schema, "#") is schema
    assert resolve(schema, "#/$defs/a%20b~1c") == {"type": "null"}
    assert resolve(schema, "#/anyOf/0") is True
    for bad in ("#/$defs/gone", "#/anyOf/x", "#/anyOf/0/x", "#/title/0", "#name", "other.json", "", 5):
        assert resolve(schema, bad) is None


def test_a_parser_types_a_value_behind_an_escaped_reference():
    schema = {"properties": {"n": {"$ref": "#/$defs/a%20b"}}, "$defs": {"a b": {"type": "integer"}}}
    parsing = Parsing(tool_parser="qwen3_coder", tools=[Tool(name="count", parameters=schema)])
    text = "<tool_call>\n<function=count>\n<parameter=n>\n123\n</parameter>\n</function>\n</tool_call>"
    (call,) = parse_text(parsing, [text], "stop")["tool_calls"]
    assert json.loads(call["arguments"]) == {"n": 123}


@pytest.mark.parametrize(
    ("schema", "simple"),
    [
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, {"exclusiveMinimum": 0}),
        ({"type": "array", "items": [{"type": "null"}]}, {"prefixItems": [{"type": "null"}]}),
        ({"type": "integer", "maximum": 10**30}, {"maximum": 1e30}),
    ],
)
def test_an_engine_takes_what_a_gateway_accepts(schema, simple):
    assert schema_fault(schema, enforced=True) is None
    assert simplify(schema, strict=True).items() >= simple.items()


def count_of(value):
    """Containers and strings, keys included, and the depth."""
    if not isinstance(value, dict | list):
        return int(isinstance(value, str)), 0
    inner = [count_of(item) for item in ([*value, *value.values()] if isinstance(value, dict) else value)]
    return 1 + sum(count for count, _ in inner), 1 + max((depth for _, depth in inner), default=0)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.recursive(
        st.integers() | st.text('a"\\[]{},.e'),
        lambda inner: st.lists(inner) | st.dictionaries(st.text('"\\]'), inner),
    ),
    st.integers(1, 9),
)
def test_an_extent_ignores_what_strings_hold_wherever_its_slices_end(value, slice_bytes):
    with mock.patch.object(extent, "_SLICE_BYTES", slice_bytes):
        found = extent.JsonSize().add(json.dumps(value).encode())
    assert (found.heavy_values, found.depth) == count_of(value)
