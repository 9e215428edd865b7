"""A scripted engine core, which joins `vllm serve` over ZMQ as a headless engine on another host does.

Its messages are msgpack arrays, in the order of the fields in vLLM 0.33's `vllm.v1.engine`.
"""

import asyncio
import time

import scripts
import uvloop
import zmq
import zmq.asyncio
from msgspec.msgpack import decode, encode

ADD, ABORT, UTILITY = b"\x00", b"\x01", b"\x03"
QUEUED, SCHEDULED, STOP = 1, 2, 0
DESCRIPTION = {
    "max_model_len": 131072,
    "num_gpu_blocks": 1 << 20,
    "block_size": 16,
    "dp_stats_address": None,
    "dtype": "bfloat16",
    "vllm_version": "0.33.0",
    "world_size": 1,
    "data_parallel_size": 1,
    "tensor_parallel_size": 1,
    "pipeline_parallel_size": 1,
    "decode_context_parallel_size": 1,
    "data_parallel_rank": 0,
    "max_num_seqs": 4096,
    "max_num_batched_tokens": 131072,
    "instance_id": "script",
    "supports_lora": False,
    "max_loras": 0,
}


class Core:
    def __init__(self, socket):
        self.socket = socket
        self.batches = {}  # by step_ms: each running request's remaining tokens, the next one at the end
        self.loops = {}

    def send(self, outputs):
        running = sum(map(len, self.batches.values()))
        self.socket.send(encode([0, outputs, {"num_running_reqs": running}, time.monotonic()]))

    def add(self, request_id, prompt_ids, *_):
        """The first token goes out at once, as the other workers' does."""
        ids, step_ms = scripts.read(prompt_ids)
        self.batches.setdefault(step_ms, {})[request_id] = ids[:0:-1]
        events = [{"type": kind, "timestamp": time.monotonic()} for kind in (QUEUED, SCHEDULED)]
        prefill = {"num_prompt_tokens": len(prompt_ids), "num_computed_tokens": len(prompt_ids)}
        self.send([[request_id, ids[:1], *[None] * 5, events, *[None] * 3, prefill]])
        if step_ms not in self.loops:
            self.loops[step_ms] = asyncio.create_task(self.run_steps(step_ms))

    async def run_steps(self, step_ms):
        batch = self.batches[step_ms]
        while batch:
            await (scripts.next_step(step_ms) if step_ms else asyncio.sleep(0))
            outputs = [[request_id, [left.pop()]] for request_id, left in batch.items()]
            for output in outputs:
                if not batch[output[0]]:
                    del batch[output[0]]
                    output += [None, None, None, STOP]
            self.send(outputs)
        del self.loops[step_ms]

    def abort(self, *request_ids):
        for batch in self.batches.values():
            for request_id in request_ids:
                batch.pop(request_id, None)

    def call(self, client, call_id, method, arguments):
        result = ["generate"] if method == "get_supported_tasks" else None
        self.socket.send(encode([0, [], None, time.monotonic(), [call_id, None, [None, result]]]))


def connect(context, kind, address):
    socket = context.socket(kind)
    socket.identity, socket.hwm = bytes(2), 0  # Rank 0. Its queues have no limit, like the real core's.
    socket.connect(address)
    return socket


async def main():
    context = zmq.Context()
    handshake, place = (
        connect(context, zmq.DEALER, "tcp://127.0.0.1:21151"),
        {"local": False, "headless": True},
    )
    handshake.send(encode({"status": "HELLO", **place}))
    addresses = decode(handshake.recv())["addresses"]
    requests = connect(zmq.asyncio.Context(context), zmq.DEALER, addresses["inputs"][0])
    core = Core(connect(context, zmq.PUSH, addresses["outputs"][0]))
    await requests.send(encode(DESCRIPTION))
    handshake.send(encode({"status": "READY", **place}))

    handlers = {ADD: core.add, ABORT: core.abort, UTILITY: core.call}
    while True:
        kind, message = await requests.recv_multipart()
        handlers[kind](*decode(message))


uvloop.run(main())
