"""Notices that a lane has lost records.

A topic can be deleted and created again, and a broker restored from an older copy. The lane then grows
again, so an offset that a reader had reached may well exist and be another record's.
"""

from zlib import crc32

from tailrace_runtime.kafka.chunks import RawRecord
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.reader import SMALL_FETCH_BYTES, Reader
from tailrace_runtime.kafka.topics import AnyTopic
from tailrace_schemas.records.snapshots import Bookmark

CHECK_INTERVAL_S = 3
# Records bear their writers' times, which differ a little.
OVERLAP_MS = 2000


def bookmark(record: RawRecord | None) -> Bookmark | None:
    if record is None or record.damaged:
        return None
    return Bookmark(offset=record.offset, timestamp=record.timestamp, checksum=crc32(record.value))


class LossCheck:
    def __init__(self, cluster: Cluster, topic: AnyTopic, lane: int) -> None:
        self._reader = Reader(cluster, topic, lane, SMALL_FETCH_BYTES)
        self._earlier: Bookmark | None = None

    def note(self, record: RawRecord) -> None:
        """A record that was read. The first one gives the next check something older to look for."""
        if self._earlier is None:
            self._earlier = bookmark(record)

    async def find_loss(self, latest: Bookmark | None) -> Bookmark | None:
        """Returns a bookmark whose record has gone. Call it regularly, with the last record that was read.

        It looks for the record of the call before, since a reader may have gone on into a new log unawares.
        """
        earlier = self._earlier or latest
        if earlier and not await self.holds(earlier):
            self._earlier = None
            return earlier
        self._earlier = latest
        return None

    async def holds(self, mark: Bookmark) -> bool:
        """A record that retention has removed, or that is damaged, says nothing against the log."""
        if record := await self._reader.record_at(mark.offset):
            return record.damaged or bookmark(record) == mark
        return mark.offset < await self._reader.start_offset()

    async def bookmark_before(self, offset: int | None = None) -> Bookmark | None:
        """Of the record before an offset; by default, of the lane's last."""
        if offset is None:
            offset = await self._reader.end_offset()
        return bookmark(await self._reader.record_at(offset - 1)) if offset else None

    async def offset_after_loss(self, read_until_ms: float) -> int:
        """Where the records begin that are new to one who had read the lost log up to a time."""
        self._earlier = None
        return await self._reader.offset_at(read_until_ms - OVERLAP_MS)
