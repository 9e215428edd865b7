"""The real chat templates in ../shared, and the parts of conversations."""

from functools import cache
from pathlib import Path

import pytest

from tailrace_gateway.prompting import Conversation
from tailrace_gateway.prompting.budget import Budget
from tailrace_gateway.prompting.chat import ChatFormat
from tailrace_gateway.prompting.template import ChatTemplate
from tailrace_runtime.formats import detect_formats

TEMPLATES = Path(__file__).resolve().parents[4] / "shared" / "templates"
SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}}

every_template = pytest.mark.parametrize("name", sorted(p.stem for p in TEMPLATES.glob("*.jinja")) or ["any"])


def source_of(name):
    if not TEMPLATES.is_dir():
        pytest.skip("The chat templates are outside data, and ../shared/templates is absent")
    return (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")


@cache
def chat_format(source):
    return ChatFormat(ChatTemplate(source, SPECIAL_TOKENS), detect_formats(source)[0] or "hermes")


def render(source, messages, tools=(), **options):
    return chat_format(source).render(Conversation(messages, list(tools), **options), Budget())


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(call_id, arguments, name="get_weather"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def calling(*calls, content=None, **fields):
    return say("assistant", content, tool_calls=list(calls), **fields)


def result(call_id, content):
    return say("tool", content, tool_call_id=call_id)


def tool(name="get_weather", **function):
    return {"type": "function", "function": {"name": name, **function}}


WEATHER = tool(description="Tells the weather.", parameters=CITY | {"required": ["city"]})
