"""A remembered check is quicker, so it must not show one team what another has sent."""

import re

import pytest

from tailrace_gateway.api.common import json_schemas
from tailrace_gateway.offload import set_current_key
from tailrace_runtime.encoding.json_schema import is_regex


@pytest.mark.parametrize(
    "check",
    [
        lambda: json_schemas.check_regex("heron-[0-9]+", "regex"),
        lambda: json_schemas.check_schema({"pattern": "heron-[0-9]+"}, "schema", enforced=True),
    ],
    ids=["regex", "schema"],
)
async def test_a_check_is_remembered_for_each_team_apart(monkeypatch, check):
    checked = []

    async def in_process(work, seconds):
        checked.append(team)
        return work()

    monkeypatch.setattr(json_schemas, "in_process", in_process)
    for team in ("ann", "ann", "bob", "bob", "ann"):
        set_current_key(team)
        await check()
    assert checked == ["ann", "bob"]


def test_no_compiled_pattern_is_left_for_the_next_team():
    look_ahead = "(?=heron)[a-z]+"
    compiled = re.compile(look_ahead)
    assert is_regex(look_ahead)
    assert re.compile(look_ahead) is not compiled
