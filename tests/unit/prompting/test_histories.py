"""Whatever shape a history has, every template shows all of it. Words that must show start with `XX`."""

import copy
import json
import random
import re

import pytest

from tests.unit.prompting.samples import (
    CHATML,
    WEATHER,
    call,
    calling,
    every_template,
    render,
    result,
    say,
    source_of,
    tool,
)

ASK, ANSWER, AGAIN = say("user", "XXask"), say("assistant", "XXanswer"), say("user", "XXagain")
OSLO, LIMA = call("call_1", '{"city": "XXoslo"}'), call("call_2", {"city": "XXlima"})
COLD, WARM = result("call_1", "XXcold"), result("call_2", "XXwarm")


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


HISTORIES = {
    "one call": [ASK, calling(OSLO), COLD],
    "finished round": [say("system", "XXrules"), ASK, calling(LIMA), WARM, ANSWER, AGAIN],
    "parallel calls": [ASK, calling(OSLO, LIMA), WARM, COLD],
    "calls in separate messages": [ASK, calling(OSLO), calling(LIMA), COLD, WARM],
    "text beside a call": [ASK, calling(OSLO, content="XXaside"), COLD, ANSWER, AGAIN],
    "text before a call": [ASK, ANSWER, calling(OSLO), COLD],
    "text between call and result": [ASK, calling(OSLO), ANSWER, COLD],
    "user between call and result": [ASK, calling(OSLO), AGAIN, COLD],
    "user after a result": [ASK, calling(OSLO), COLD, AGAIN],
    "call without a result": [ASK, calling(OSLO), AGAIN],
    "result without a call": [ASK, ANSWER, COLD],
    "one id twice": [ASK, calling(OSLO), COLD, calling(LIMA | {"id": "call_1"}), result("call_1", "XXwarm")],
    "broken arguments": [ASK, calling(call("call_1", '{"city": "XXosl')), COLD],
    "arguments that are a list": [ASK, calling(call("call_1", '["XXoslo"]')), COLD],
    "empty arguments": [ASK, calling(call("call_1", ""), call("call_2", "null")), COLD, WARM],
    "nested arguments": [
        ASK,
        calling(call("call_1", {"a": [{"b": "XXdeep"}, 1.5, True], "items": "XXi"})),
        COLD,
    ],
    "null and empty content": [ASK, say("assistant", None), AGAIN, calling(OSLO), result("call_1", None)],
    "content parts": [
        say("system", parts("XXa", "XXb")),
        say("user", parts("XXc", "XXd")),
        calling(OSLO, content=parts("XXe")),
        result("call_1", parts("XXf", "XXg")),
    ],
    "developer": [say("developer", "XXpolicy"), ASK],
    "many instructions": [say("developer", "XXa"), say("system", "XXb"), say("system", "XXc"), ASK],
    "late instructions": [
        say("system", "XXa"),
        ASK,
        ANSWER,
        say("system", "XXb"),
        AGAIN,
        say("developer", "XXc"),
    ],
    "only a system turn": [say("system", "XXrules")],
    "assistant first": [ANSWER, ASK],
    "repeated roles": [ASK, AGAIN, ANSWER, say("assistant", "XXmore"), say("user", "XXlast")],
    "reasoning in one turn only": [ASK, ANSWER, AGAIN, calling(OSLO, reasoning_content="Hm."), COLD],
    "reasoning": [ASK, calling(OSLO, content="XXaside", reasoning_content="Hm."), COLD],
}


def assert_shows(source, messages, tools):
    before = copy.deepcopy((messages, tools))
    text = render(source, messages, tools)
    missing = [word for word in re.findall(r"XX\w+", json.dumps(before)) if word not in text]
    assert not missing, f"{messages}\n{text}"
    assert "'type': 'text'" not in text
    assert (messages, tools) == before
    return text


@every_template
@pytest.mark.parametrize("tools", [[WEATHER], []], ids=["tools", "no tools"])
def test_nothing_vanishes(name, tools):
    source = source_of(name)
    nones = render(source, [ASK], tools).count("None")
    for messages in HISTORIES.values():
        text = assert_shows(source, messages, tools)
        assert text.count("None") <= nones, text


def random_history(rng):
    messages, open_calls = [], []
    for index in range(rng.randint(1, 8)):
        word = f"XX{index}w"
        role = rng.choice(
            ["system", "developer", "user", "user", "assistant", "calls", "calls", "tool", "tool"]
        )
        if role == "calls":
            ids = [f"c{index}_{n}" for n in range(rng.randint(1, 3))]
            open_calls += ids
            calls = [call(call_id, {"city": f"XX{call_id}"}) for call_id in ids]
            messages.append(calling(*calls, content=rng.choice([None, "", word])))
        elif role == "tool":
            messages.append(
                result(open_calls.pop(rng.randrange(len(open_calls))) if open_calls else "x", word)
            )
        else:
            messages.append(say(role, rng.choice([word, word, word, ""])))
        if messages[-1]["role"] == "assistant" and rng.random() < 0.3:
            messages[-1]["reasoning_content"] = "Hm."
    return messages


@every_template
def test_nothing_vanishes_from_random_histories(name):
    rng = random.Random(name)
    for _ in range(30):
        assert_shows(source_of(name), random_history(rng), rng.choice([[WEATHER], []]))


SCHEMAS = [
    {},
    {"type": "object"},
    {"type": "object", "properties": {"XXp": {"oneOf": []}}},
    {"type": "object", "properties": {"XXp": {}}},
    {"type": "object", "properties": {"XXp": True}},
    {"type": "object", "properties": {"XXp": {"type": "string"}}},
    {"type": "object", "properties": {"XXp": {"type": ["string", "null"], "default": None}}},
    {"type": "object", "properties": {"XXp": {"type": "array"}, "XXq": {"type": "object"}}},
    {
        "type": "object",
        "properties": {"XXp": {"type": "array", "items": {"type": "integer"}, "default": [1]}},
    },
    {"type": "object", "properties": {"XXp": {"type": "integer", "enum": [1, 2], "default": 1}}},
    {"type": "object", "properties": {"XXp": {"anyOf": [{"type": "string"}, {"type": "null"}]}}},
    {"type": "object", "properties": {"XXp": {"oneOf": [{"type": "string"}, {"const": 1}], "default": 1}}},
    {"type": "object", "properties": {"XXp": {"$ref": "#/$defs/A"}}, "$defs": {"A": {"type": "string"}}},
    {
        "type": "object",
        "properties": {"XXp": {"type": "object", "properties": {"items": {"type": "string"}}}},
    },
]


@every_template
def test_every_tool_is_shown(name):
    source = source_of(name)
    assert_shows(source, [ASK], [tool("XXbare"), tool("XXnull", description=None, parameters=None)])
    for schema in SCHEMAS:
        assert_shows(source, [ASK], [tool("XXname", description="XXabout", parameters=schema)])


@every_template
def test_arguments_render_alike_as_string_and_object_with_big_integers_intact(name):
    arguments = {"city": "Tromsø", "id": 2**80 + 1}
    as_object, as_string = (
        render(source_of(name), [ASK, calling(call("call_1", value)), COLD], [WEATHER])
        for value in (arguments, json.dumps(arguments))
    )
    assert as_string == as_object
    assert "Tromsø" in as_string
    assert str(2**80 + 1) in as_string
    assert '\\"city' not in as_string


@every_template
def test_results_follow_the_order_of_their_calls(name):
    text = render(source_of(name), HISTORIES["parallel calls"], [WEATHER])
    assert text.index("XXoslo") < text.index("XXcold") < text.index("XXwarm")


@every_template
def test_a_final_message_can_be_continued(name):
    assert render(source_of(name), [ASK, ANSWER], continue_final_message=True).endswith("XXanswer")


@pytest.mark.parametrize(
    "name",
    ["qwen3", "harmony", "gemma4", "kimi_k2", "lfm2", "mistral_new", "apertus", "cohere_command4", "glm47"],
)
def test_reasoning_reaches_the_place_that_the_template_reads(name):
    messages = [ASK, calling(OSLO, reasoning_content="XXthought"), COLD]
    assert render(source_of(name), messages, [WEATHER], thinking=True).count("XXthought") == 1


@pytest.mark.parametrize("name", ["mistral_old", "mistral_call_id"])
def test_mistral_gets_nine_character_ids_and_keeps_its_own(name):
    messages = [ASK, calling(OSLO, call("a1B2c3D4e", {})), COLD, result("a1B2c3D4e", "")]
    text = render(source_of(name), messages, [WEATHER])
    ids = re.findall(r'(?:id": "|\[CALL_ID\]|\[TOOL_RESULTS\])(\w+)', text)
    assert ids == [ids[0], "a1B2c3D4e"] * 2
    assert re.fullmatch("[A-Za-z0-9]{9}", ids[0])


def test_kimi_ids_count_on_through_the_conversation():
    text = render(source_of("kimi_k2"), HISTORIES["one id twice"], [WEATHER])
    assert re.findall(r"functions\.get_weather:(\d)", text) == ["0", "0", "1", "1"]


def test_a_template_that_ignores_tools_gets_them_in_the_hermes_format():
    assert render(
        CHATML, [say("developer", "Be brief."), ASK, calling(OSLO, LIMA), COLD, WARM], [WEATHER]
    ) == (
        "<|im_start|>system\nBe brief.\n\n"
        f"You may call functions.\n<tools>\n{json.dumps(WEATHER)}\n</tools>\n"
        "For each call, reply with:\n"
        '<tool_call>\n{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call><|im_end|>\n'
        "<|im_start|>user\nXXask<|im_end|>\n<|im_start|>assistant\n"
        '<tool_call>\n{"name": "get_weather", "arguments": {"city": "XXoslo"}}\n</tool_call>\n'
        '<tool_call>\n{"name": "get_weather", "arguments": {"city": "XXlima"}}\n</tool_call><|im_end|>\n'
        "<|im_start|>user\n<tool_response>\nXXcold\n</tool_response>\n"
        "<tool_response>\nXXwarm\n</tool_response>\n"
        "Use this result to answer in plain words.<|im_end|>\n<|im_start|>assistant\n"
    )


@pytest.mark.parametrize("name", ["deepseek_r1", "deepseek_v31"])
def test_a_template_with_calls_but_no_tools_is_shown_its_own_format(name):
    text = render(source_of(name), [ASK], [WEATHER])
    assert re.search("reply with:\n<｜tool▁calls▁begin｜>.*<｜tool▁calls▁end｜><｜User｜>", text, re.DOTALL)


STRICT = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}[{{ m.role }}]{{ m.content }}{% endfor %}"
)
ONLY_PARTS = (
    "{% for m in messages %}[{{ m.role }}]{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}"
)


@pytest.mark.parametrize("source", [CHATML, STRICT, ONLY_PARTS], ids=["chatml", "strict", "only parts"])
def test_nothing_vanishes_from_plain_templates(source):
    rng = random.Random(0)
    for messages in [*HISTORIES.values(), *(random_history(rng) for _ in range(200))]:
        assert_shows(source, messages, [tool("XXname")])


def test_without_a_system_role_instructions_open_the_first_user_turn():
    assert render(STRICT, [say("system", "Be brief."), ASK]) == "[user]Be brief.\n\nXXask"
