"""The text of a custom tool's call does not depend on how its arguments were split."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace_gateway.api.responses.custom_input import CustomInput


def decode(pieces):
    decoder = CustomInput()
    return "".join(map(decoder.feed, pieces)), decoder.finish()


@settings(derandomize=True, deadline=None)
@given(st.text(), st.booleans())
def test_any_string_streams_exactly(text, escaped):
    assert decode(json.dumps({"input": text}, ensure_ascii=escaped)) == (text, "")


@settings(derandomize=True, deadline=None, max_examples=500)
@given(st.lists(st.sampled_from(["\\", "u", "\\u", "d83d", "de00", "00e9", "n", '"', "x", "\n"])))
def test_broken_strings_do_not_depend_on_chunking_and_can_be_sent(atoms):
    arguments = '{"input": "' + "".join(atoms)
    assert "".join(decode(arguments)).encode() == "".join(decode([arguments])).encode()


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ('{"patch": "a\\nb"}', "a\nb"),
        ('{"why": "x", "input": "a"}', "a"),
        ('{"a": 1, "b": 2}', '{"a": 1, "b": 2}'),
        ('{"input": "cut of', "cut of"),
        ('{"input": "\\d+ \\ud83d!"}', "\\d+ \ufffd!"),
        (json.dumps({"patch": "a" * 999}), "a" * 999),
    ],
)
def test_other_arguments_are_passed_on(arguments, text):
    assert "".join(decode(arguments)) == "".join(decode([arguments])) == text
