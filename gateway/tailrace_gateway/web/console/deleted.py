"""Whether a stream was deleted. That leaves its tokens in the log, so the console has to ask."""

from tailrace_gateway.streams.hub import Hub
from tailrace_runtime.clock import CLOCK_SKEW_MS
from tailrace_runtime.kafka.reader import SMALL_FETCH_BYTES, Reader
from tailrace_runtime.kafka.topics import Topic
from tailrace_schemas.ids import StreamAddress
from tailrace_schemas.results import result_key


class DeletedStreams:
    def __init__(self, hub: Hub) -> None:
        self._cluster = hub.cluster
        self._deletions = hub._deletions  # noqa: SLF001

    def heard_of(self, stream_id: str) -> bool:
        """Asks Kafka nothing, so it may be a moment behind."""
        return self._deletions.has(stream_id)

    async def has(self, stream_id: str, address: StreamAddress) -> bool:
        """Knows every deletion that was acknowledged before the call, at whichever gateway."""
        if await self._deletions.knows_all() or self.heard_of(stream_id):
            return self.heard_of(stream_id)
        key = result_key(stream_id, "deleted")
        reader = Reader(self._cluster, Topic.RESULTS, address.clean_lane, SMALL_FETCH_BYTES)
        reader.seek(await reader.offset_at(address.created_ms - CLOCK_SKEW_MS))
        async for records in reader.until():
            if any(record.key == key for record in records):
                return True
        return False
