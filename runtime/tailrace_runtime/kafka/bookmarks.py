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
# Reading resumes this much earlier after a loss, because the writers' clocks differ a little.
OVERLAP_MS = 2000


def bookmark(record: RawRecord | None) -> Bookmark | None:
    if record is None or record.damaged:
        return None
    return Bookmark(offset=record.offset, timestamp=record.timestamp, checksum=crc32(record.value))


class LossCheck:
    def __init__(self, cluster: Cluster, topic: AnyTopic, lane: int) -> None:
        self._reader = Reader(cluster, topic, lane, SMALL_FETCH_BYTES)
        self._previous: Bookmark | None = None

    def note(self, record: RawRecord) -> None:
        """Note a record that was read. The first one gives the next check an older record to look for."""
        if self._previous is None:
            self._previous = bookmark(record)

    async def find_loss(self, latest: Bookmark | None) -> Bookmark | None:
        """Return a bookmark whose record is gone, or None. Call this regularly with the last record read.

        The check uses the previous call's bookmark, since the reader may already be reading a new log.
        """
        previous = self._previous or latest
        if previous and not await self.holds(previous):
            self._previous = None
            return previous
        self._previous = latest
        return None

    async def holds(self, mark: Bookmark) -> bool:
        """Return whether the log has the marked record. An expired or damaged record counts as present."""
        if record := await self._reader.record_at(mark.offset):
            return record.damaged or bookmark(record) == mark
        return mark.offset < await self._reader.start_offset()

    async def bookmark_before(self, offset: int | None = None) -> Bookmark | None:
        """Return the bookmark of the record before an offset, or by default of the lane's last record."""
        if offset is None:
            offset = await self._reader.end_offset()
        return bookmark(await self._reader.record_at(offset - 1)) if offset else None

    async def offset_after_loss(self, read_until_ms: float) -> int:
        """Return the offset at which to resume, for a reader that had read the lost log up to a time."""
        self._previous = None
        return await self._reader.offset_at(read_until_ms - OVERLAP_MS)
