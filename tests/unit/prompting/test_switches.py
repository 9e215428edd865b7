"""Hints about reasoning set whatever switches a template has."""

import pytest

from tests.unit.prompting.samples import CHATML, every_template, render, say, source_of

HELLO = [say("user", "Hello")]
EFFORTS = ["none", "minimal", "low", "medium", "high", "xhigh", "max", "unheard of"]


@pytest.mark.parametrize(
    ("name", "hints", "switches"),
    [
        ("qwen3", {"thinking": False}, {"enable_thinking": False}),
        ("qwen3", {"reasoning_effort": "none"}, {"enable_thinking": False}),
        ("gemma4", {"reasoning_effort": "low"}, {"enable_thinking": True}),
        ("deepseek_v31", {"thinking": True}, {"thinking": True}),
        ("deepseek_v4", {"reasoning_effort": "xhigh"}, {"thinking": True, "reasoning_effort": "max"}),
        ("harmony", {"reasoning_effort": "xhigh"}, {"reasoning_effort": "high"}),
        ("harmony", {"thinking": False}, {"reasoning_effort": "low"}),
        ("hy_v3", {"thinking": True}, {"reasoning_effort": "high"}),
        ("hy_v3", {"reasoning_effort": "minimal"}, {"reasoning_effort": "low"}),
        ("inkling", {"thinking": False}, {"reasoning_effort": "none"}),
        ("kimi_k3", {"reasoning_effort": "medium"}, {"thinking_effort": "high"}),
        ("minimax_m3", {"thinking": False}, {"thinking_mode": "disabled"}),
        ("muse_glimmer", {"reasoning_effort": "low"}, {"reasoning_strength": "low"}),
        ("seed_oss", {"thinking": False}, {"thinking_budget": 0}),
        ("cohere_command4", {"thinking": False}, {"reasoning": False}),
    ],
)
def test_a_hint_sets_the_templates_own_switch(name, hints, switches):
    source = source_of(name)
    assert (
        render(source, HELLO, **hints)
        == render(source, HELLO, template_kwargs=switches)
        != render(source, HELLO)
    )


def test_a_switch_that_is_a_word_in_the_messages():
    assert render(source_of("nemotron_deci"), HELLO, thinking=False).endswith("<think></think>")


@every_template
def test_no_hint_makes_a_template_fail(name):
    for effort in EFFORTS:
        for thinking in (None, False, True):
            assert "Hello" in render(source_of(name), HELLO, reasoning_effort=effort, thinking=thinking)


def test_explicit_arguments_win_also_under_another_name():
    source = (
        "{{ thinking if thinking is defined else enable_thinking }} {{ reasoning_effort }} {{ verbosity }}"
    )
    hints = {"reasoning_effort": "high", "verbosity": "low"}
    assert render(source, HELLO, **hints) == "True high low"
    explicit = {"enable_thinking": False, "reasoning_effort": 0.5}
    assert render(source, HELLO, template_kwargs=explicit, **hints) == "False 0.5 low"


def test_hints_change_nothing_without_switches():
    assert render(CHATML, HELLO, reasoning_effort="high", thinking=True, verbosity="low") == render(
        CHATML, HELLO
    )
