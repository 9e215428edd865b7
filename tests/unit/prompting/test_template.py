"""Templates render as in transformers, and cannot get out of their sandbox or run away."""

import pytest

from tailrace_gateway.errors import ApiError
from tailrace_gateway.prompting import budget
from tailrace_gateway.prompting.template import ChatTemplate, cut_at_tag, tag_end
from tests.harness.programs import needs
from tests.unit.prompting.samples import (
    CHATML,
    SPECIAL_TOKENS,
    WEATHER,
    call,
    calling,
    every_template,
    render,
    result,
    say,
    source_of,
)

HELLO = [say("user", "Hello")]
CHAT = [say("system", "Be <brief> & kind."), say("user", " Héllo 🌍\n"), say("assistant", "Hi "), *HELLO]
ROUND = [*HELLO, calling(call("a1B2c3D4e", {"city": "<Ås>"}), content=""), result("a1B2c3D4e", "2 °C")]


def reference(source, messages, tools=None, add_generation_prompt=False, **kwargs):
    """None where transformers fails."""
    needs("transformers")
    utils = pytest.importorskip("transformers.utils.chat_template_utils")
    options = SPECIAL_TOKENS | kwargs | {"add_generation_prompt": add_generation_prompt}
    try:
        return utils.render_jinja_template([messages], tools, chat_template=source, **options)[0][0]
    except Exception:
        return None


@every_template
def test_renders_as_transformers_does(name):
    source = source_of(name)
    template = ChatTemplate(source, SPECIAL_TOKENS)
    cases = [
        (messages, tools, prompt, kwargs)
        for messages in (HELLO, CHAT, ROUND)
        for tools in (None, [WEATHER])
        for prompt in (False, True)
        for kwargs in ({}, {"enable_thinking": False})
    ]
    compared = 0
    for messages, tools, prompt, kwargs in cases:
        if (expected := reference(source, messages, tools, prompt, **kwargs)) is not None:
            assert template.render(messages, tools, prompt, **kwargs) == expected
            compared += 1
    if (expected := reference(source, CHAT[:3], [WEATHER], continue_final_message=True)) is not None:
        assert cut_at_tag(template.render(tag_end(CHAT[:3]), [WEATHER])) == expected
        compared += 1
    assert compared >= 4


@every_template
def test_a_history_that_the_template_takes_is_not_rewritten(name):
    messages = [*CHAT[:2], say("assistant", "Hi", reasoning_content=""), *HELLO]
    source = source_of(name)
    expected = reference(source, messages, None, True) or reference(source, messages, [], True)
    assert render(source, messages) == expected


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages %}\n  {% generation %}{{ m.content }}{% endgeneration %}\n"
        "{% break %}{% endfor %}",
        "{{ messages | tojson(indent=1, sort_keys=true) }}{{ messages[1] | tojson(ensure_ascii=true) }}",
        "{{ strftime_now('%Y') | length }} {{ 2 ** 10 * 3 }} {{ '-' * 3 }}",
        "{{ [] }} {{ [] + [1] }} {{ [] | tojson }}",
        "{{ messages[0].missing is defined }} {{ messages[0].items() | list }}",
        "{{ documents }} {{ bos_token }}",
        "{{ messages.__class__ }}{{ ''.__class__ }}{{ messages[0].__class__ }}{{ namespace().__init__ }}",
    ],
)
def test_the_language_is_that_of_transformers(source):
    assert ChatTemplate(source, SPECIAL_TOKENS).render(CHAT) == reference(source, CHAT)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{{ raise_exception('No system turns') }}", "No system turns"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception.__globals__.keys() }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages[0].update(role='x') }}", "unsafe"),
        ("{% include 'other.jinja' %}", "no loader"),
        ("{{ 'x' * 10 ** 10 }}", "too long"),
        ("{{ 9 ** (9 ** 9) }}", "too large"),
        ("{% set x = 'x' * 10 ** 6 %}{% for i in range(1000) %}{{ x }}{% endfor %}", "longer than"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ raise_exception('Not \\ud800') }}", r"Not \?"),
        ("{{ 1 / 0 }}", "division"),
        ("{% if %}", "invalid"),
        ("{{ 1 | no_such_filter }}", "invalid"),
    ],
)
def test_a_failing_template_is_a_bad_request(source, reason):
    with pytest.raises(ApiError, match=reason) as caught:
        ChatTemplate(source, {}).render(HELLO)
    assert caught.value.status == 400
    assert [say("user", "Hello")] == HELLO


@pytest.mark.parametrize(
    "source",
    [
        "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    ],
)
def test_an_endless_template_is_stopped(source, monkeypatch):
    monkeypatch.setattr(budget, "MAX_SECONDS", 0.05)
    with pytest.raises(ApiError, match="took more than"):
        ChatTemplate(source, {}).render(HELLO)


def test_a_template_may_change_its_own_lists_and_they_start_empty_each_time():
    template = ChatTemplate("{% set seen = [] %}{% set _ = seen.append(1) %}{{ seen }}", {})
    assert [template.render(HELLO), template.render(HELLO)] == ["[1]", "[1]"]


def test_continuing_keeps_the_trailing_space():
    assert render(CHATML, CHAT[:3], continue_final_message=True).endswith("assistant\nHi ")
