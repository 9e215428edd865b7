"""What the engines say. The peers' workers read it from the prompt's end: '@@kind:tokens:step_ms@@'."""

import asyncio
import functools
import json
import os
import re

from tokenizers import Tokenizer

MODEL = os.path.join(os.environ["PEERS_DIR"], "model")
EOS = 2
PROSE = (
    "The river ran past the old mill, and the people of the town would often walk there in the evening. "
    "Nobody knew who had built it, but every child had a story about the wheel and the water. "
)
ARGUMENTS = {"city": "Paris"}
CALL = "<tool_call>\n" + json.dumps({"name": "get_weather", "arguments": ARGUMENTS}) + "\n</tool_call>"

tokenizer = Tokenizer.from_file(f"{MODEL}/tokenizer.json")
next_steps = {}


def encode(text):
    return tokenizer.encode(text, add_special_tokens=False).ids


@functools.cache
def text(kind, length):
    ending = CALL if kind == "tool" else ""
    return tokenizer.decode(encode(PROSE * (length // 30 + 1))[: length - len(encode(ending))]) + ending


@functools.cache
def token_ids(kind, length):
    return [*encode(text(kind, length)), EOS]


def next_step(step_ms):
    if step_ms not in next_steps:
        loop, next_steps[step_ms] = asyncio.get_running_loop(), asyncio.Event()
        left_ms = step_ms - loop.time() * 1000 % step_ms
        loop.call_later((left_ms if left_ms > 2 else step_ms) / 1000, lambda: next_steps.pop(step_ms).set())
    return next_steps[step_ms].wait()


def read(prompt_ids):
    """The token ids and the step_ms that a prompt asks for."""
    kind, length, step_ms = re.findall(r"@@(\w+):(\d+):(\d+)@@", tokenizer.decode(list(prompt_ids[-48:])))[-1]
    return token_ids(kind, int(length)), int(step_ms)


async def generate(prompt_ids):
    """Yields (token id, whether it is the last)."""
    ids, step_ms = read(prompt_ids)
    for position, token_id in enumerate(ids, 1):
        if step_ms and position > 1:
            await next_step(step_ms)
        yield token_id, position == len(ids)
