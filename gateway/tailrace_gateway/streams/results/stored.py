"""A stored stream, as it was read from `results`."""

from dataclasses import dataclass
from io import BytesIO
from itertools import islice

import ijson

from tailrace_gateway.streams.event_log import EventLog
from tailrace_runtime.encoding.records import BadRecord, decode, validate
from tailrace_runtime.events import LastEvent
from tailrace_schemas.records.results import Result, Start

_EVENTS_AT_ONCE = 64
# A decoded record takes about this many times its encoded size.
INFLATION = 4


@dataclass(frozen=True, slots=True, weakref_slot=True)
class StoredStream:
    """A stored stream is immutable, since all its concurrent readers share it."""

    start: Start
    # The Kafka timestamp of the start record.
    written_ms: int
    # The approximate size in memory, in bytes.
    footprint: int
    # Both are None while the stream runs.
    events: EventLog | None = None
    last: LastEvent | None = None
    # This is known only for a response that was queued.
    has_begun: bool = False

    @property
    def is_waiting(self) -> bool:
        return self.start.queued is not None and not (self.has_begun or self.last)

    @property
    def size(self) -> int:
        """The number of bytes that a reader of the whole stream has to process."""
        return self.footprint + (self.events.json_bytes if self.events else 0)


def from_start(record: bytes, written_ms: int) -> StoredStream:
    """Decode a start record, or raise `BadRecord`."""
    return StoredStream(validate(Start, decode(record)), written_ms, len(record) * INFLATION)


def with_result(stored: StoredStream, record: bytes) -> StoredStream:
    """Add a result, or raise `BadRecord`. Decoding it all at once could stall the loop and fill memory."""
    events, footprint, last = EventLog(), stored.footprint, None
    try:
        version = next(ijson.items(BytesIO(record), "v"), None)
        items = ijson.items(BytesIO(record), "events.item", use_float=True)
        while chunk := list(islice(items, _EVENTS_AT_ONCE)):
            checked = validate(Result, {"v": version, "events": chunk}).events
            footprint += events.add(checked)
            _, kind, payload = checked[-1]
            last = LastEvent(kind, payload)
    except (ijson.JSONError, UnicodeDecodeError) as error:
        raise BadRecord(f"not JSON: {error!r:.200}") from None
    if last is None:
        raise BadRecord("no list of events")
    return StoredStream(stored.start, stored.written_ms, footprint, events, last)
