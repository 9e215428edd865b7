"""Sends a lane's output to its topics."""

import contextlib
from typing import Any

from tailrace_pipeline import instruments
from tailrace_pipeline.core.output import Output
from tailrace_runtime.codec import encode
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.kafka.writer import Writer
from tailrace_schemas.base import VERSION
from tailrace_schemas.ids import member_lane

# Few enough that a piece seldom exceeds a record.
EVENTS_PER_PIECE = 2048


def publish(out: Output, writer: Writer, cluster: Cluster, lane: int) -> None:
    for clean_lane, events in out.events.items():
        for start in range(0, len(events), EVENTS_PER_PIECE):
            writer.add_to_frame(Topic.CLEAN, clean_lane, encode(events[start : start + EVENTS_PER_PIECE]))
        events.clear()
    for stream_id, clean_lane, history in out.results:
        result = encode({"v": VERSION, "events": history})
        writer.send(Topic.RESULTS, clean_lane, result, f"{stream_id}/result".encode())
    for engine, command in out.commands:
        _command(writer, engine, command)
    for record in out.metrics:
        partition = lane % cluster.partitions(Topic.METRICS)
        writer.send(Topic.METRICS, partition, encode(record), record["request_id"].encode())
        instruments.observe(record)
    out.results.clear()
    out.commands.clear()
    out.metrics.clear()


def publish_slowly(out: Output, writer: Writer) -> None:
    """What would be wasteful to do for every frame."""
    for engine, stream_id, attempt in out.strays:
        _command(writer, engine, {"v": VERSION, "type": "abort", "id": stream_id, "attempt": attempt})
    out.strays.clear()
    for model, gaps in out.gaps.items():
        for gap_ms, times in gaps.items():
            instruments.INTER_TOKEN.observe(model, max(gap_ms, 0) / 1000, times)
        gaps.clear()


def _command(writer: Writer, engine: str, command: dict[str, Any]) -> None:
    # An id that names no lane came from a damaged record, and there is no such engine.
    with contextlib.suppress(ValueError, IndexError, AttributeError):
        writer.send(Topic.REQUESTS, member_lane(engine), encode(command), engine.encode())
