"""The stream processors.

    tokens ──▶ process_frames: detokenize, jail, parse, stop ──┬─▶ clean, and the database for stored streams
                                                               ├─▶ metrics
                                                               └─▶ requests: aborts and retries

    metrics ──▶ count_usage ──▶ the database: a row for each request, and sums for bills and budgets

A lane is a partition, and a frame is a record with the new tokens of many streams.
"""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

from tailrace_pipeline.faust.app import FaustApp, as_record
from tailrace_pipeline.ledger.usage_lane import UsageLane
from tailrace_pipeline.worker.batching import OutputBatcher
from tailrace_pipeline.worker.lane import LaneRunner
from tailrace_pipeline.worker.outputs import Outputs


def add_topology(
    app: FaustApp,
    tokens_topic: str,
    lanes: Mapping[int, LaneRunner],
    outputs: Outputs,
    crash: Callable[[BaseException], None],
) -> None:
    # No acks: Faust would commit frames whose output is not safe yet. `checkpoints.py` commits instead.
    tokens = app.topic(tokens_topic, acks=False, key_serializer="raw", value_serializer="raw")
    batcher = OutputBatcher(lanes, outputs)

    @app.agent(tokens, name="tailrace.process_frames")  # type: ignore[untyped-decorator]
    async def process_frames(stream: Any) -> None:
        try:
            async for event in stream.events():
                lane = lanes.get(event.message.partition)
                # Detokenize, jail, parse and stop. `core/` does that, with the machines in `text/`.
                if lane and lane.process(as_record(event.message)):
                    # Write to `clean`, `metrics` and `requests`, together with other busy lanes.
                    batcher.add(lane)
                    await outputs.wait_for_capacity()
        except Exception as error:
            # Faust would skip the frame and go on. A successor starts from the last checkpoint instead.
            crash(error)


def add_usage_topology(
    app: FaustApp, metrics_topic: str, lanes: Mapping[int, UsageLane], has_streams: Callable[[], bool]
) -> None:
    metrics = app.topic(metrics_topic, acks=False, key_serializer="raw", value_serializer="raw")

    @app.agent(metrics, name="tailrace.count_usage")  # type: ignore[untyped-decorator]
    async def count_usage(stream: Any) -> None:
        async for event in stream.events():
            number = event.message.partition
            if lane := lanes.get(number):
                lane.process(as_record(event.message))
            # With a backlog to count, it leaves most of the worker's time to the streams.
            while lane and lane.is_full and lanes.get(number) is lane:
                await asyncio.sleep(0.1 if has_streams() else 0.002)
