"""A thousand mixed requests through a real stack that loses an engine, and what their clients were told."""

import asyncio
import json
import random
from dataclasses import dataclass
from pathlib import Path

import aiohttp

ROOT = Path(__file__).resolve().parents[3]
EXAMPLES = ROOT / "examples" / "recordings"
PATHS = {
    "chat": "/v1/chat/completions",
    "completions": "/v1/completions",
    "responses": "/v1/responses",
    "messages": "/v1/messages",
}
KEYS = {"mill": "key-of-the-mill", "weir": "key-of-the-weir"}
PROMPT = "a confidential question"
INSTRUCTIONS = "confidential instructions"
USER = '=HYPERLINK("confidential user")'
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>'
TEXTS = {
    "plain": "The wheel turns, 水車 🌊 and all.",
    "reasoning": "<think>\nLet me see.\n</think>\n\nIt is 4.",
    "call": f"One moment.{CALL}",
    "malformed": '<tool_call>\n{"name": "weather", "arguments": {"city": "Os',
    "stop": "One EN two END three four five",
    "failing": "This answer breaks off in the middle.",
}
TOTAL, MIGRATING, CANCELLED, ABANDONED = 1000, 32, 20, 20


@dataclass
class Told:
    api: str
    kind: str
    key: str
    body: dict
    resumable: bool = False
    id: str = ""
    # The bytes of the SSE, if the client read them all.
    sse: bytes | None = None
    # Prompt and completion tokens, if the client was told.
    usage: tuple[int, int] | None = None


def request(api, kind, rng, *, stream=True, **engine_options):
    body = {"model": "m", "stream": stream, "engine_options": {"text": TEXTS.get(kind), **engine_options}}
    tool = {"name": "weather", "parameters": SCHEMA}
    messages = [{"role": "user", "content": PROMPT * rng.randint(1, 4)}]
    if api == "chat":
        body |= {"messages": messages, "tools": [{"type": "function", "function": tool}], "user": USER}
        body |= {"logprobs": True, "top_logprobs": 1} if rng.random() < 0.2 else {}
    elif api == "completions":
        body |= {"prompt": PROMPT, "echo": not stream}
    elif api == "responses":
        body |= {"input": messages, "instructions": INSTRUCTIONS, "tools": [{"type": "function", **tool}]}
    else:
        body |= {"messages": messages, "tools": [{"name": "weather", "input_schema": SCHEMA}]}
    if api in ("chat", "completions"):
        body |= {"n": rng.choice([1, 1, 2, 3])} | (
            {"stream_options": {"include_usage": True}} if stream else {}
        )
    if kind == "stop" and api != "responses":
        body["stop_sequences" if api == "messages" else "stop"] = ["END"]
    body["max_output_tokens" if api == "responses" else "max_tokens"] = 100 if kind in TEXTS else 2000
    return Told(api, kind, rng.choice(list(KEYS)), body)


def objects(sse):
    return [json.loads(line[6:]) for line in sse.split(b"\n") if line.startswith(b"data: {")]


def note(told, values):
    for value in values:
        value = value.get("response") or value.get("message") or value
        told.id = told.id or value["id"]
        if (usage := value.get("usage")) and "prompt_tokens" in usage:
            told.usage = usage["prompt_tokens"], usage["completion_tokens"]
        elif usage and usage["output_tokens"]:
            told.usage = usage["input_tokens"], usage["output_tokens"]


async def ask(session, told, begun=None):
    headers = {"Authorization": f"Bearer {KEYS[told.key]}", "Tailrace-Resumable": str(told.resumable)}
    async with session.post(PATHS[told.api], json=told.body, headers=headers) as response:
        assert response.status == 200, await response.text()
        if not told.body["stream"]:
            return note(told, [await response.json()])
        data = b"".join(
            [await response.content.readuntil(b"\n\n") for _ in range(5 * (told.kind not in TEXTS))]
        )
        note(told, objects(data))
        if begun:
            begun.release()
        if told.kind == "abandoned":
            return response.close()
        if told.kind == "cancelled":
            async with session.delete(f"/v1/streams/{told.id}", headers=headers) as cancelled:
                assert cancelled.status == 200
        told.sse = data + await response.read()
        note(told, objects(told.sse))


def mixed(rng, count):
    for index in range(count):
        kind = "failing" if index % 100 == 0 else rng.choice(list(TEXTS)[:-1])
        options = {"tokens_per_step": rng.choice([1, 1, 3]), "fail_after": 3 if kind == "failing" else None}
        stream = kind == "failing" or rng.random() < 0.8
        told = request(rng.choice(list(PATHS)), kind, rng, stream=stream, **options)
        told.resumable = told.api != "responses" and stream and rng.random() < 0.2
        yield told


async def drive(url, kill_first_engine):
    """`kill_first_engine` is called while every one of the migrating streams runs."""
    rng, apis, room, begun = random.Random(7), list(PATHS), asyncio.Semaphore(32), asyncio.Semaphore(0)
    moving = [request(apis[index % 4], "migrating", rng, step_ms=50) for index in range(MIGRATING)]
    for told in moving:
        told.body["engine_options"]["text"] = f"<think>\n{'Hm. ' * 10}\n</think>\n\n{'Well, ' * 5}{CALL}"
    rest = list(mixed(rng, TOTAL - MIGRATING - CANCELLED - ABANDONED))
    rest += [request(apis[index % 4], "abandoned", rng, step_ms=50) for index in range(ABANDONED)]
    rest += [request("chat", "cancelled", rng, step_ms=50) for _ in range(CANCELLED)]
    for told in rest[-CANCELLED:]:
        told.resumable = True
    rng.shuffle(rest)

    async def in_turn(told):
        async with room:
            await ask(session, told)

    async with aiohttp.ClientSession(url) as session, asyncio.TaskGroup() as group:
        await asyncio.gather(*map(in_turn, rest))
        for told in moving:
            group.create_task(ask(session, told, begun))
        for _ in moving:
            await begun.acquire()
        kill_first_engine()
    return rest + moving
