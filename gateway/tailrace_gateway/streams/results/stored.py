"""A kept stream, as it was read from `results`."""

from dataclasses import dataclass
from io import BytesIO
from itertools import islice

import ijson

from tailrace_gateway.streams.event_log import EventLog
from tailrace_runtime.encoding.records import BadRecord, decode, validate
from tailrace_runtime.events import LastEvent
from tailrace_schemas.records.results import Result, Start

_EVENTS_AT_ONCE = 64
# Decoded, a record takes about so many times its bytes.
INFLATION = 4


@dataclass(frozen=True, slots=True, weakref_slot=True)
class StoredStream:
    """All who read the stream at one time share it, so nothing in it is ever changed."""

    start: Start
    # When Kafka got the start.
    written_ms: int
    # About the bytes of memory that it takes.
    footprint: int
    # Both are None while it runs.
    events: EventLog | None = None
    last: LastEvent | None = None
    # Known only of a response that was queued.
    has_begun: bool = False

    @property
    def is_waiting(self) -> bool:
        return self.start.queued is not None and not (self.has_begun or self.last)

    @property
    def size(self) -> int:
        """The bytes that whoever reads all of it works through."""
        return self.footprint + (self.events.json_bytes if self.events else 0)


def from_start(record: bytes, written_ms: int) -> StoredStream:
    """Raises `BadRecord`."""
    return StoredStream(validate(Start, decode(record)), written_ms, len(record) * INFLATION)


def with_result(stored: StoredStream, record: bytes) -> StoredStream:
    """Raises `BadRecord`. Decoded in one go, a long result would stop the gateway and fill its memory."""
    events, footprint, last = EventLog(), stored.footprint, None
    try:
        version = next(ijson.items(BytesIO(record), "v"), None)
        items = ijson.items(BytesIO(record), "events.item", use_float=True)
        while some := list(islice(items, _EVENTS_AT_ONCE)):
            checked = validate(Result, {"v": version, "events": some}).events
            footprint += events.add(checked)
            _, kind, payload = checked[-1]
            last = LastEvent(kind, payload)
    except (ijson.JSONError, UnicodeDecodeError) as error:
        raise BadRecord(f"not JSON: {error!r:.200}") from None
    if last is None:
        raise BadRecord("no list of events")
    return StoredStream(stored.start, stored.written_ms, footprint, events, last)
