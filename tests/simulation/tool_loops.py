"""Responses that call MCP tools: the server, the client, and what must hold for them."""

import asyncio
import sys
from collections import Counter
from types import SimpleNamespace

import orjson

import tailrace_gateway.api.mcp
from tests.simulation.scripts import Script
from tests.simulation.sockets import request
from tests.system.faults.scripts import words

SERVERS = '[mill]\nurl = "http://simulated"'
TOOLS = [
    {"name": "read", "input_schema": {"type": "object"}, "annotations": {"readOnlyHint": True}},
    {"name": "write", "input_schema": {"type": "object"}},
]
LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


def simulate_mcp(network):
    """Replaces the module that speaks to MCP servers. `network.tool_calls` counts the calls by key."""
    network.tool_calls, rng = Counter(), network.scheduler.rng

    async def list_tools(server, authorization):
        await asyncio.sleep(rng.random() / 10)
        return TOOLS

    async def call_tool(server, authorization, name, arguments):
        await asyncio.sleep(rng.random() / 100)
        network.tool_calls[arguments["key"]] += 1
        number = network.tool_calls[arguments["key"]]
        await asyncio.sleep(rng.random() ** 2)
        return f"number {number}"

    client = tailrace_gateway.api.mcp.client = SimpleNamespace(list_tools=list_tools, call_tool=call_tool)
    sys.modules["tailrace_gateway.api.mcp.client"] = client


def loop_script(rng, tokenizer, name):
    """Each turn but the last says a little, and calls a tool."""
    said = [f"A {words(rng, 3)}." for _ in range(rng.choice([2, 3]))]
    calls = [
        {"name": rng.choice(TOOLS)["name"], "arguments": {"key": f"{name}/{n}"}} for n in range(len(said) - 1)
    ]
    turns = [
        f"{text}<tool_call>{orjson.dumps(call).decode()}</tool_call>"
        for text, call in zip(said, calls, strict=False)
    ]
    turns.append(said[-1])
    counts = [len(tokenizer.encode(text).ids) + 1 for text in turns]
    options = {"turns": turns, "text": ["".join(said)], "step_ms": 200, "tokens_per_step": max(counts) // 5}
    fields = {
        "engine_options": options,
        "tools": [{"type": "mcp", "server_label": "mill", "require_approval": "never"}],
    }
    return Script(fields, {(0, "content"): "".join(said)}, "stop", sum(counts))


def texts_up_to_each_call(turns):
    """Each has what the earlier turns said, and then one turn with its call."""
    said = [turn.partition("<tool_call>")[0] for turn in turns]
    return ["".join(said[:number]) + turn for number, turn in enumerate(turns)]


async def follow_loop(call, gateways, rng):
    """Starts a response under an idempotency key, and reads its events from one gateway after another.

    Returns the last event's response, or the error of a request that was refused.
    """
    body = {"model": "m", "input": "Go", "stream": True, "background": call.kind == "queued loop"}
    headers = {"X-Request-Id": call.name, "Idempotency-Key": call.name}
    while True:
        gateway, patience_s = rng.choice(gateways), rng.choice([None, rng.uniform(0.01, 2)])
        if call.id:
            asked = "GET", f"/v1/responses/{call.id}?stream=true&starting_after={call.events - 1}"
        else:
            asked, call.gateway = ("POST", "/v1/responses", body | call.script.fields, headers), gateway.name
        response = await request(gateway.process, *asked, hang_up_after_s=patience_s)
        if response.status not in (0, 200, 503) and response.is_whole:
            return response.json()
        for text in response.body.split(b"\n\n")[:-1]:
            event = orjson.loads(text.partition(b"data: ")[2])
            # After a loss, the events that are left may be fewer than the reader has had.
            if event["sequence_number"] != call.events and event["type"] != "response.failed":
                call.complaints.append(f"event {event['sequence_number']} came in place of {call.events}")
            call.events += 1
            call.id = call.id or event["response"]["id"]
            if event["type"] == "response.output_text.delta":
                call.text[0, "content"] = call.text.get((0, "content"), "") + event["delta"]
            if event["type"] in LAST_EVENTS:
                return event["response"]
        await asyncio.sleep(rng.random())


def loop_problems(call, records, tool_calls, has_loss):
    """Promise 3 for each turn, and that no call is repeated unless it is harmless and its result was lost."""
    turns = call.script.fields["engine_options"]["turns"]
    for number, turn in enumerate(turns[:-1]):
        if "write" in turn.partition("<tool_call>")[2] and tool_calls[f"{call.name}/{number}"] > 1:
            yield 4, f"its call {number} has been made twice"
    made = [item for item in call.output if item["type"] == "mcp_call"]
    for number, item in enumerate(made):
        if item["output"] not in (None, f"number {tool_calls[f'{call.name}/{number}']}"):
            yield 4, f"its call {number} has been made again after {item['output']} was saved"
    if call.outcome == "completed" and len(made) != len(turns) - 1:
        yield 4, f"it has made {len(made)} calls"
    billed = [one for one in records if one["completion_tokens"]]
    counts, is_certain = (
        [one["completion_tokens"] for one in billed],
        call.outcome == "completed" and not has_loss,
    )
    if is_certain and (len(counts), sum(counts)) != (len(turns), call.script.tokens):
        yield 3, f"its {len(turns)} turns were billed as {counts}"
