"""A stored stream, as it was read from the database."""

from dataclasses import dataclass

from tailrace_runtime.encoding.event_log import EventLog
from tailrace_runtime.encoding.records import decode, validate
from tailrace_runtime.encoding.runs import decode_runs, events_of
from tailrace_runtime.events import LastEvent
from tailrace_schemas.records.results import Start

# Decoded JSON takes about this many times its encoded size.
INFLATION = 4


@dataclass(frozen=True, slots=True, weakref_slot=True)
class StoredStream:
    """A stored stream is immutable, since all its concurrent readers share it."""

    start: Start
    # The approximate size in memory, in bytes.
    footprint: int
    # The digests of its users, and of those whose turns it continues.
    users: frozenset[str] = frozenset()
    # Both are None while the stream runs.
    events: EventLog | None = None
    last: LastEvent | None = None
    # This is known only for a response that was queued, and for a turn of a run.
    has_begun: bool = False

    @property
    def is_waiting(self) -> bool:
        return self.start.queued is not None and not (self.has_begun or self.last)

    @property
    def size(self) -> int:
        """The number of bytes that a reader of the whole stream has to process."""
        return self.footprint + (self.events.json_bytes if self.events else 0)


def decode_stream(start: bytes, result: bytes | None, users: str | None, has_begun: bool) -> StoredStream:
    """Decode a row. Its result is decoded run by run, since all at once it could fill the memory."""
    events, footprint, last = EventLog(), len(start) * INFLATION, None
    for run in decode_runs(result or b""):
        footprint += events.add(events_of(run))
        last = LastEvent(*run[1:3])
    decoded, digests = validate(Start, decode(start)), frozenset((users or "").split())
    return StoredStream(decoded, footprint, digests, events if last else None, last, has_begun)
