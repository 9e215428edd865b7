"""How far a lane's state has got in its log."""

from tailrace_runtime.kafka.bookmarks import bookmark
from tailrace_runtime.kafka.chunks import Assembler, RawRecord, WholeRecord
from tailrace_schemas.records.snapshots import Bookmark


class Cursor:
    """The three offsets differ only around a value that comes in parts."""

    def __init__(self, safe: int = 0, covered: int = 0, last: Bookmark | None = None) -> None:
        # Where to start reading, to miss no value that the state lacks.
        self.safe = safe
        # The state has all values that end before this offset.
        self.covered = max(covered, safe)
        # The record that comes next.
        self.wanted = safe
        self._last: Bookmark | RawRecord | None = last
        self._assembler = Assembler()

    @property
    def last_record(self) -> Bookmark | None:
        if isinstance(self._last, RawRecord):
            self._last = bookmark(self._last)
        return self._last

    def take(self, record: RawRecord) -> WholeRecord | None:
        """The wanted record. Returns the value that it completes, unless the state has that."""
        self.wanted = record.offset + 1
        message = self._assembler.add(record)
        return message if record.offset >= self.covered else None

    def cover(self, record: RawRecord) -> None:
        """The state now has all that the record just taken holds."""
        if record.offset >= self.covered:
            oldest = self._assembler.oldest
            self.covered, self.safe = self.wanted, self.wanted if oldest is None else oldest
            if not record.damaged:
                self._last = record

    def rewind(self) -> None:
        """Puts back what was taken and not covered."""
        self.wanted, self._assembler = self.safe, Assembler()

    def skip_to(self, offset: int) -> None:
        """Over offsets that hold no record."""
        self.wanted = offset
        if self._assembler.oldest is None:
            self.safe, self.covered = offset, max(self.covered, offset)
