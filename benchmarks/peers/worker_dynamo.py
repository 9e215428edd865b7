"""A scripted worker on Dynamo's Python runtime, as its vLLM worker is."""

import asyncio

import scripts
import uvloop
from dynamo.llm import ModelInput, ModelRuntimeConfig, ModelType, WorkerType, register_model
from dynamo.runtime import DistributedRuntime


async def generate(request, context):
    async for token_id, last in scripts.generate(request["token_ids"]):
        yield {"token_ids": [token_id], "finish_reason": "stop"} if last else {"token_ids": [token_id]}


async def main():
    endpoint = DistributedRuntime(asyncio.get_running_loop(), "file", "tcp").endpoint(
        "dynamo.backend.generate"
    )
    config = ModelRuntimeConfig()
    config.tool_call_parser, config.context_length = "hermes", 131072
    await register_model(
        ModelInput.Tokens,
        ModelType.Chat | ModelType.Completions,
        endpoint,
        scripts.MODEL,
        "m",
        worker_type=WorkerType.Aggregated,
        runtime_config=config,
        ignore_weights=True,
    )
    await endpoint.serve_endpoint(generate)


uvloop.run(main())
