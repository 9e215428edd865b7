"""Real chat templates: each is recognised, and the calls that it writes are read back."""

import os
import random

import pytest

from tailrace_gateway.prompting.template import ChatTemplate
from tailrace_runtime.formats import detect_formats, reasoning_state, tool_format
from tests.unit.text.support import HARD_STRINGS, TOOLS, calls_of, parse, parsing, random_calls

# Template: tool format, reasoning format, and the state that its default prompt leaves.
OPEN, FREE, SHUT = (True, True), (False, True), (False, False)
TEMPLATES = {
    "apertus": ("apertus", "apertus", FREE),
    "cohere_command3": ("cohere_command3", "cohere_command3", SHUT),
    "cohere_command4": ("cohere_command4", "cohere_command4", OPEN),
    "deepseek_r1": ("deepseek_v3", "deepseek_r1", SHUT),
    "deepseek_v3": ("deepseek_v3", None, SHUT),
    "deepseek_v31": ("deepseek_v31", "deepseek_v3", SHUT),
    "deepseek_v32": ("deepseek_v32", "deepseek_v3", SHUT),
    "deepseek_v4": ("deepseek_v4", "deepseek_v4", SHUT),
    "functiongemma": ("functiongemma", None, SHUT),
    "gemma4": ("gemma4", "gemma4", SHUT),
    "gigachat3": ("gigachat3", None, SHUT),
    "glm45": ("glm45", "glm45", FREE),
    "glm47": ("glm47", "glm45", OPEN),
    "granite": ("granite", "granite33", FREE),
    "granite4": ("hermes", None, SHUT),
    "harmony": ("openai", "openai_gptoss", FREE),
    "hermes": ("hermes", None, SHUT),
    "hy_v3": ("hy_v3", "hy_v3", SHUT),
    "inkling": ("inkling", "inkling", FREE),
    "internlm": ("internlm", None, SHUT),
    "k2_horizon": ("k2_horizon", "k2_horizon", OPEN),
    "kimi_k2": ("kimi_k2", "kimi_k2", FREE),
    "kimi_k3": ("kimi_k3", "kimi_k3", OPEN),
    "lfm2": ("lfm2", "qwen3", FREE),
    "ling3": ("glm45", "glm45", OPEN),
    "llama3_json": ("llama3_json", None, SHUT),
    "minicpm5": ("minicpm5", "qwen3", FREE),
    "minimax_m2": ("minimax_m2", "minimax_m2", OPEN),
    "minimax_m3": ("minimax_m3", "minimax_m3", FREE),
    "mistral_call_id": ("mistral_v11", None, SHUT),
    "mistral_new": ("mistral", "mistral", FREE),
    "mistral_old": ("mistral_v3", None, SHUT),
    "muse_glimmer": ("muse", "muse", FREE),
    "nemotron_deci": ("nemotron_deci", "nemotron_deci", OPEN),
    "nemotron_v3": ("qwen3_coder", "qwen3", OPEN),
    "phi4_mini_json": ("phi4_mini_json", None, SHUT),
    "poolside_v1": ("glm47", "glm45", OPEN),
    "pythonic": ("pythonic", None, SHUT),
    "qwen25": ("hermes", None, SHUT),
    "qwen3": ("hermes", "qwen3", FREE),
    "qwen35": ("qwen3_coder", "qwen3", OPEN),
    "qwen3_coder": ("qwen3_coder", None, SHUT),
    "seed_oss": ("seed_oss", "seed_oss", FREE),
    "step3p5": ("qwen3_coder", "qwen3", OPEN),
}
WRITE_NO_CALLS = {"granite", "phi4_mini_json"}
# These lose information: one writes strings without quotes, the other without escapes.
STRINGS = {"pythonic": ["Oslo", "north gate"], "lfm2": [s for s in HARD_STRINGS if not set(s) & set("'\\")]}
ROUNDS = int(os.environ.get("ROUND_TRIPS", "4"))
QUESTION = [{"role": "user", "content": "The question."}]
SCHEMA = {"type": "object", "properties": {"text": {"type": "string", "description": "A text."}}}
OFFERED = [
    {"type": "function", "function": {"name": tool.name, "description": "A tool.", "parameters": SCHEMA}}
    for tool in TOOLS[:2]
]


def load(shared, name):
    source = (shared / "templates" / f"{name}.jinja").read_text(encoding="utf-8")
    return source, ChatTemplate(source, {"bos_token": "", "eos_token": "</s>"})


def answer_with(template, calls):
    listed = [
        {"id": f"abcdefgh{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]
    message = {"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": listed}
    return template.render([*QUESTION, message], OFFERED, False).rpartition("The question.")[2]


def test_every_template_is_listed(shared):
    assert {path.stem for path in (shared / "templates").glob("*.jinja")} == set(TEMPLATES)


@pytest.mark.parametrize("name", TEMPLATES)
def test_formats_and_reasoning_state_are_recognised(shared, name):
    tools, reasoning, state = TEMPLATES[name]
    source, template = load(shared, name)
    assert detect_formats(source) == (tools, reasoning)
    assert detect_formats(source, answer_with(template, [("note", {"text": "x"})])) == (tools, reasoning)
    assert reasoning_state(reasoning, tools, template.render(QUESTION, OFFERED, True)) == state


@pytest.mark.parametrize("name", sorted(set(TEMPLATES) - WRITE_NO_CALLS))
def test_rendered_calls_are_read_back(shared, name):
    tools, rng = TEMPLATES[name][0], random.Random(name)
    _, template = load(shared, name)
    for _ in range(ROUNDS):
        calls = random_calls(rng, 3 if tool_format(tools).parallel else 1, STRINGS.get(name, HARD_STRINGS))
        text = answer_with(template, calls)
        result = parse(parsing(tools), text, splits=rng.sample(range(len(text)), 3))
        assert calls_of(result) == calls, text
        assert result["malformed"] == 0
