"""What the tests of all APIs share."""

import json
import uuid
from typing import NamedTuple

import anthropic
import httpx
import openai

from tailrace_schemas.records.job import unpack_tokens
from tests.harness.topics import find_value
from tests.harness.waiting import TIMEOUT, block_on

ASK = [{"role": "user", "content": "When is high water in Cork?"}]
PORT = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
TIDE = {"name": "tide", "description": "Looks up a tide.", "parameters": PORT}
CHAT_TIDE = {"type": "function", "function": TIDE}
FLAT_TIDE = {"type": "function", **TIDE}
CLAUDE_TIDE = {"name": "tide", "description": "Looks up a tide.", "input_schema": PORT}
HARD_TEXT = 'Tides: 潮汐 🌊, "quoted", back\\slash, 100%d, line\nbreak\n\ndata: x\u2028\u2029\x85end'
# An answer that outlasts any test.
ENDLESS = {"step_ms": 20}

# The least that each generating route takes, and the name of its token limit.
APIS = {
    "/v1/chat/completions": ({"messages": ASK}, "max_tokens"),
    "/v1/completions": ({"prompt": "High water"}, "max_tokens"),
    "/v1/responses": ({"input": "High water?"}, "max_output_tokens"),
    "/v1/messages": ({"messages": ASK}, "max_tokens"),
}


def call(name="tide", **arguments):
    return (
        f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"
    )


THINK_SAY_CALL = f"<think>\nNeed the table.\n</think>\n\nChecking.{call(port='Cork')}\n{call(port='Cóbh 🌊')}"


def says(text, **options):
    """Arguments for an SDK call that make the `script` engine say the text."""
    return {"extra_body": {"engine_options": {"text": text}, **options}}


def body_for(path, limit=4, **fields):
    least, limit_name = APIS[path]
    return {"model": "m", **least, limit_name: limit, **fields}


def unique():
    return uuid.uuid4().hex


def http_client(url):
    return httpx.Client(base_url=url, timeout=TIMEOUT, trust_env=False)


def openai_client(url, key="x"):
    return openai.OpenAI(
        base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=TIMEOUT, _strict_response_validation=True
    )


def anthropic_client(url, key="x"):
    return anthropic.Anthropic(
        base_url=url, api_key=key, max_retries=0, timeout=TIMEOUT, _strict_response_validation=True
    )


class Sse(NamedTuple):
    id: str | None
    name: str | None
    data: str

    @property
    def json(self):
        return json.loads(self.data)


def sse(response):
    """The events as they arrive. httpx also ends a line at U+2028, as some clients do."""
    assert response.status_code == 200, response.read()
    assert response.headers["content-type"].startswith("text/event-stream")
    fields = {}
    for line in response.iter_lines():
        if line:
            name, _, value = line.partition(":")
            assert name in ("id", "event", "data", ""), line
            fields[name] = value.removeprefix(" ")
        elif "data" in fields:
            yield Sse(fields.get("id"), fields.get("event"), fields["data"])
            fields = {}


def sent(stack, http, stream_id):
    """What the gateway handed to the engine for this stream, with the first prompt as text."""

    def matches(value):
        return value.get("opened", {}).get("id") == stream_id

    record = block_on(find_value(stack.kafka, stack.topic("requests"), matches))
    tokens = unpack_tokens(record["job"]["prompts"][0]).tolist()
    prompt = http.post("/detokenize", json={"model": "m", "tokens": tokens}).json()["prompt"]
    return record["job"] | {"parsing": record["opened"]["parsing"], "prompt": prompt}


def chat_prompt(http, messages, **fields):
    """The text that chat makes of a conversation."""
    tokens = http.post("/tokenize", json={"model": "m", "messages": messages, **fields}).json()["tokens"]
    return http.post("/detokenize", json={"model": "m", "tokens": tokens}).json()["prompt"]
