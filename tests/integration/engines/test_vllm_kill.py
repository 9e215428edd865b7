"""One real kill of a vLLM engine, while its streams are at many places inside tool calls and JSON answers."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.harness import wait_for
from tests.harness.models import SMALL_MODEL
from tests.harness.programs import needs
from tests.integration.engines import cpu_vllm

needs("vllm")
pytestmark = [
    pytest.mark.timeout(2 * cpu_vllm.START_SECONDS),
    pytest.mark.skipif(not os.environ.get("SLOW_TESTS"), reason="starts vLLM twice; set SLOW_TESTS=1"),
]

PLACES = 10
STOP = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}, "nights": {"enum": [1, 2, 3]}},
    "required": ["city", "nights"],
    "additionalProperties": False,
}
TRIP = {
    "type": "object",
    "properties": {"stops": {"type": "array", "items": STOP, "minItems": 6, "maxItems": 6}},
    "required": ["stops"],
    "additionalProperties": False,
}
KINDS = {
    "call": {
        "tools": [{"type": "function", "function": {"name": "book", "parameters": TRIP, "strict": True}}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
    },
    "json": {"response_format": {"type": "json_schema", "json_schema": {"name": "trip", "schema": TRIP}}},
}


class Reader:
    """Reads a stream's content or its call's arguments in a thread."""

    def __init__(self, client, threads, kind):
        self.kind, self.pieces = kind, []
        self.done = threads.submit(self._read, client)

    def _read(self, client):
        messages = [{"role": "user", "content": "Book a trip through six cities of Europe."}]
        request = {"model": "m", "messages": messages, "temperature": 0, "max_tokens": 250}
        for chunk in client.chat.completions.create(**request, **KINDS[self.kind], stream=True):
            delta = chunk.choices[0].delta
            if piece := delta.tool_calls[0].function.arguments if delta.tool_calls else delta.content:
                self.pieces.append(piece)
        return chunk.id, "".join(self.pieces), chunk.choices[0].finish_reason

    def wait_for_pieces(self, count):
        wait_for(lambda: len(self.pieces) >= count or self.done.done(), "the stream", 300, interval=0.01)


def test_every_stream_ends_with_the_undisturbed_text(new_stack):
    def start_engine():
        flags = ["--engine", "vllm", "--model", SMALL_MODEL, "--served-model-name", "m"]
        flags += ["--dtype", cpu_vllm.DTYPE, "--max-model-len", 1024, "--max-num-seqs", 2 * PLACES]
        engine = new_stack.add_engine(*flags, *cpu_vllm.FLAGS, env=cpu_vllm.ENVIRONMENT)
        new_stack.wait_ready(cpu_vllm.START_SECONDS)
        return engine

    new_stack.add_pipeline("--engine-wait", cpu_vllm.START_SECONDS)
    new_stack.add_gateway()
    first = start_engine()
    client = openai.OpenAI(base_url=f"{new_stack.url}/v1", api_key="none", max_retries=0)
    wait_for(lambda: client.models.list().data, "the model to be listed")
    with ThreadPoolExecutor(2 * PLACES) as threads:
        alone = [Reader(client, threads, kind) for kind in KINDS]
        undisturbed = {reader.kind: reader.done.result()[1:] for reader in alone}
        assert all(len(json.loads(text)["stops"]) == 6 for text, _ in undisturbed.values())

        # The first call sets the pace, so that each pair is some tokens behind the one before.
        readers = []
        for place in range(PLACES):
            readers += [Reader(client, threads, kind) for kind in KINDS]
            readers[0].wait_for_pieces(1 + 3 * place)
        for reader in readers:
            reader.wait_for_pieces(1)
        first.signal(signal.SIGKILL)
        # Until the second engine starts, the readers have just what the first one wrote.
        first.wait()
        heard = [(reader.kind, "".join(reader.pieces)) for reader in readers]
        start_engine()

        assert len(set(heard)) == 2 * PLACES
        for reader, (kind, before) in zip(readers, heard, strict=True):
            stream_id, *ending = reader.done.result()
            assert tuple(ending) == undisturbed[kind]
            assert 0 < len(before) < len(ending[0])
            assert new_stack.metrics_record(stream_id)["attempts"] == 2
