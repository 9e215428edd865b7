"""The stream processor.

    tokens ──▶ process_frames: detokenize, jail, parse, stop ──┬─▶ clean, and `results` for kept streams
                                                               ├─▶ metrics
                                                               └─▶ requests: aborts and retries

A lane is a partition, and a frame is a record with the new tokens of many streams.
"""

from collections.abc import Callable, Mapping
from typing import Any

from tailrace_pipeline.faust_app import as_record
from tailrace_pipeline.gathering import Gathering
from tailrace_pipeline.outputs import Outputs
from tailrace_pipeline.runner import LaneRunner


def add_topology(
    app: Any,
    tokens_topic: str,
    lanes: Mapping[int, LaneRunner],
    outputs: Outputs,
    crash: Callable[[BaseException], None],
) -> None:
    # No acks: Faust would commit frames whose output is not safe yet. `checkpoints.py` commits instead.
    tokens = app.topic(tokens_topic, acks=False, key_serializer="raw", value_serializer="raw")
    gathering = Gathering(lanes, outputs)

    @app.agent(tokens, name="tailrace.process_frames")  # type: ignore[untyped-decorator]
    async def process_frames(stream: Any) -> None:
        try:
            async for event in stream.events():
                lane = lanes.get(event.message.partition)
                # Each frame once, whole and in order, although every rebalance rewinds the stream.
                frame = lane.admit(as_record(event.message)) if lane else None
                if lane is None or frame is None:
                    continue

                # Detokenize, jail, parse, stop. `core/` does that, with the machines in `text/`.
                lane.apply(frame)

                # To `clean`, `metrics` and `requests`, together with other lanes' output if those are busy.
                gathering.add(lane)
                await outputs.room()
        except Exception as error:
            # Faust would skip the frame and go on. A successor starts from the last checkpoint instead.
            crash(error)
