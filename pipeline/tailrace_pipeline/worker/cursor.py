"""Tracks how much of a lane's log its state reflects."""

from tailrace_runtime.kafka.bookmarks import bookmark
from tailrace_runtime.kafka.chunks import Assembler, RawRecord, WholeRecord
from tailrace_schemas.records.snapshots import Bookmark


class Cursor:
    """Three offsets, which differ only around a value that is split over several records."""

    def __init__(self, safe: int = 0, covered: int = 0, last: Bookmark | None = None) -> None:
        # Reading from this offset misses no value that the state lacks.
        self.safe = safe
        # The state has all values that end before this offset.
        self.covered = max(covered, safe)
        # The offset of the next record to read.
        self.wanted = safe
        self._last: Bookmark | RawRecord | None = last
        self._assembler = Assembler()

    @property
    def last_record(self) -> Bookmark | None:
        if isinstance(self._last, RawRecord):
            self._last = bookmark(self._last)
        return self._last

    def take(self, record: RawRecord) -> WholeRecord | None:
        """Take the wanted record. Return the value that it completes, unless the state has that value."""
        self.wanted = record.offset + 1
        message = self._assembler.add(record)
        return message if record.offset >= self.covered else None

    def cover(self, record: RawRecord) -> None:
        """Mark the record that was just taken as applied to the state."""
        if record.offset >= self.covered:
            oldest = self._assembler.oldest
            self.covered, self.safe = self.wanted, self.wanted if oldest is None else oldest
            if not record.damaged:
                self._last = record

    def rewind(self) -> None:
        """Go back to the safe offset, to read again what was taken but not applied."""
        self.wanted, self._assembler = self.safe, Assembler()

    def skip_to(self, offset: int) -> None:
        """Skip offsets that hold no record."""
        self.wanted = offset
        if self._assembler.oldest is None:
            self.safe, self.covered = offset, max(self.covered, offset)
