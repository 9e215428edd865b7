"""Recalls the model names that engines announced before this process started."""

import contextlib

from tailrace_runtime.encoding.records import BadRecord, decode, validate
from tailrace_runtime.errors import UserError
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.reader import SMALL_FETCH_BYTES, Reader
from tailrace_runtime.kafka.topics import Topic
from tailrace_schemas.records.heartbeats import Heartbeat

# A large fleet has too many heartbeats to read them all. They repeat, so evenly spaced samples are enough.
MAX_FETCHES = 100


async def past_names(cluster: Cluster) -> dict[str, float]:
    """Return each name that the `heartbeats` topic holds, with the time of its last mention."""
    names: dict[str, float] = {}
    reader = Reader(cluster, Topic.HEARTBEATS, 0, SMALL_FETCH_BYTES)
    # If Kafka refuses, the task that follows this topic reports it.
    with contextlib.suppress(UserError):
        start, end = await reader.start_offset(), await reader.end_offset()
        stride = (end - start) // MAX_FETCHES + 1
        for offset in range(start, end, stride):
            if offset + stride <= reader.offset:
                continue
            reader.seek(max(offset, reader.offset))
            for record in await reader.fetch_records():
                with contextlib.suppress(BadRecord):
                    if (beat := validate(Heartbeat, decode(record.value))).model_hash:
                        names.update(dict.fromkeys(beat.names, beat.t))
    return names
