"""A remembered check is quicker, so it must not show one team what another has sent."""

import re

from tailrace_runtime.json.schema_check import is_regex


def test_no_compiled_pattern_is_left_for_the_next_team():
    look_ahead = "(?=heron)[a-z]+"
    compiled = re.compile(look_ahead)
    assert is_regex(look_ahead)
    assert re.compile(look_ahead) is not compiled
