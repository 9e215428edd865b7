"""The log is trimmed behind a worker that does not yet know that it has been replaced."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock

from tailrace_pipeline.worker.lane import LaneRunner, WorkerParts
from tailrace_pipeline.worker.outputs import Outputs
from tailrace_pipeline.worker.published import Published
from tailrace_pipeline.worker.results import ResultWriter
from tailrace_runtime.kafka.admin import open_cluster
from tailrace_runtime.kafka.reader import Reader
from tailrace_runtime.kafka.registry import Registry
from tailrace_runtime.kafka.topics import HOUR_MS, Topic
from tailrace_runtime.kafka.writer import Writer
from tailrace_runtime.service.settings import KafkaSettings
from tests.harness import Stack, wait_for
from tests.harness.calls import CHAT, endless, session


async def until(condition):
    async with asyncio.timeout(90):
        while not condition():
            await asyncio.sleep(0.1)


def cut_off_lane(cluster, writer):
    """Its consumer fetches nothing and commits nothing. A real one is in that state only for moments."""
    faust = SimpleNamespace(end=0, seek=AsyncMock(), commit=AsyncMock(return_value=False))
    outputs = Outputs(writer, ResultWriter(None), HOUR_MS)
    parts = WorkerParts(cluster, Registry(cluster, writer), Published(cluster), outputs, writer, *[None] * 3)
    return LaneRunner(0, parts, None, faust)


async def test_it_takes_its_successors_checkpoint_and_fails_no_stream(broker, tiny_model, tmp_path):
    def snapshots_with_the_stream():
        return [one for one in stack.values("snapshots") if one["streams"]]

    with Stack(broker, tmp_path, "--lanes", 1, "--retention-hours", 0) as stack:
        stack.add_script_engine(tiny_model), stack.add_pipeline(), stack.add_gateway()
        settings = KafkaSettings(kafka=stack.wait_ready().kafka, prefix=stack.prefix)
        async with open_cluster(settings) as cluster, Writer(cluster).running() as writer:
            async with session(stack.url) as client, client.post(CHAT, json=endless()):
                offset = min(one["next_offset"] for one in wait_for(snapshots_with_the_stream))
                wait_for(lambda: any(commit.offset >= offset for commit in stack.commits().values()))
                lane = cut_off_lane(cluster, writer)
                running = asyncio.create_task(lane.run())
                await until(lambda: lane.running)
                assert len(lane.state.streams) == 1
            while await Reader(cluster, Topic.TOKENS, 0).start_offset() <= lane.wanted:
                await asyncio.sleep(0.2)
            lane.seeker.request_seek()
            await until(lambda: lane.running and not lane.state.streams)
            running.cancel()
            await writer.flush()
        assert {record["error_code"] for record in stack.values("metrics")} == {"client_disconnected"}
