"""Plain HTTP calls to a gateway."""

import json

import aiohttp

CHAT = "/v1/chat/completions"


def chat(prompt="Hello.", *, text="Fine.", step_ms=0, **fields):
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return {
        "model": "m",
        "messages": messages,
        "engine_options": {"text": text, "step_ms": step_ms},
        **fields,
    }


def endless(**fields):
    return chat(text=None, step_ms=200, max_tokens=5000, stream=True, **fields)


def session(url, key=None):
    headers = {"Authorization": f"Bearer {key}"} if key else None
    return aiohttp.ClientSession(url, headers=headers, connector=aiohttp.TCPConnector(limit=0))


async def call(client, method, path, body=None, **options):
    """The status, and the JSON that came back."""
    async with client.request(method, path, json=body, **options) as response:
        return response.status, await response.json()


async def first_chunk(response):
    while not (line := await response.content.readline()).startswith(b"data: "):
        assert line, "The stream ended"
    return json.loads(line[6:])


def chunks(sse):
    return [json.loads(line[6:]) for line in sse.split(b"\n") if line.startswith(b"data: {")]


def content(sse):
    return "".join(
        choice["delta"].get("content") or "" for chunk in chunks(sse) for choice in chunk["choices"]
    )
