"""A caller and an order are all that a stream needs."""

import asyncio
import json

import pytest

from tailrace_gateway.api import RENDERERS, chat
from tailrace_gateway.api.common.operations import JsonBody
from tailrace_gateway.streams.hub import Hub
from tailrace_gateway.types import Caller
from tailrace_runtime.service import Service
from tailrace_runtime.settings import GatewaySettings
from tests.harness import calls


@pytest.mark.timeout(120)
async def test_a_stream_is_started_and_folded(new_stack, script_model):
    new_stack.add_script_engine(script_model)
    new_stack.add_pipeline()
    new_stack.wait_ready()
    settings = GatewaySettings(kafka=new_stack.kafka, prefix=new_stack.prefix, api_key=["batches=sk-1"])
    answers = []

    async def main(service):
        hub, caller = Hub(service, settings), Caller("batches", request_id="item-7")
        await hub.join()
        while hub.why_not_ready():
            await asyncio.sleep(0.05)
        order = await chat.prepare(JsonBody(calls.chat(text="High water at noon.", n=2)), caller, hub)
        flight = await hub.streams.start(order, caller)
        try:
            choices = await flight.gather()
        finally:
            hub.streams.leave(flight)
        answers.append(json.loads(b"".join(RENDERERS[order.api](flight.head).whole(choices))))
        await hub.leave()

    await Service(settings).run(main)
    (answer,) = answers
    assert [choice["message"]["content"] for choice in answer["choices"]] == ["High water at noon."] * 2
    record = await asyncio.to_thread(new_stack.metrics_record, answer["id"])
    assert (record["key_name"], record["x_request_id"], record["status"]) == (
        "batches",
        "item-7",
        "completed",
    )
