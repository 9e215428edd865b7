"""Any text, any chunking: the same result, and no exception."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace_runtime.formats import reasoning_formats, tool_formats
from tests.unit.text.fuzz import check
from tests.unit.text.support import fragments, parse, parsing, random_calls, write_calls

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)


@pytest.mark.parametrize("row", tool_formats(), ids=lambda row: row.name)
def test_damaged_calls(row):
    rng = random.Random(row.name)
    for _ in range(12):
        reasoning = rng.choice([None, "qwen3", rng.choice(reasoning_formats()).name])
        pieces = fragments(row.name, reasoning)
        text = write_calls(row, random_calls(rng, 2))[:300]
        for _ in range(rng.randint(1, 4)):
            at = rng.randint(0, len(text))
            text = (
                text[:at]
                + "".join(rng.choices(pieces, k=rng.randint(0, 4)))
                + text[at + rng.randint(0, 20) :]
            )
        options = parsing(
            row.name,
            reasoning,
            starts_in_reasoning=rng.random() < 0.3,
            parallel_tool_calls=rng.random() < 0.8,
            stop=rng.sample(pieces, rng.choice([0, 0, 2])),
        )
        parse(options, text, rng.choice(["stop", "length"]), [rng.randint(0, len(text))])


@seeded
@given(st.binary(min_size=5, max_size=80))
def test_the_fuzzers_inputs(data):
    check(data)


@seeded
@given(st.text("ab\n", max_size=20), st.lists(st.text("ab\n", max_size=4), max_size=3), st.booleans())
def test_stop_strings_against_the_rule_itself(text, stops, include):
    expected = text, None
    for end in range(len(text), 0, -1):
        if matches := [stop for stop in stops if stop and text[:end].endswith(stop)]:
            match = max(matches, key=len)
            expected = text[: end if include else end - len(match)], match
    result = parse(parsing(stop=stops, include_stop_str_in_output=include), text)
    assert (result["content"], result["stop"]) == expected
