"""Gathers streams from the lanes that they share with all others.

Streams that began close together are gathered in one pass over each lane. Their pieces wait on disk.
"""

import contextlib
import sqlite3
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tailrace_gateway.storage.stream_store import starts_of
from tailrace_runtime.clock import CLOCK_SKEW_MS
from tailrace_runtime.database.database import Database
from tailrace_runtime.encoding.json_values import loads
from tailrace_runtime.encoding.records import BadRecord, decode_frame, encode, validate
from tailrace_runtime.events import EventCursor
from tailrace_runtime.kafka.chunks import WholeRecord
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.reader import Reader
from tailrace_runtime.kafka.scanning import scan
from tailrace_runtime.kafka.topics import Topic
from tailrace_schemas.records.ids import StreamAddress, stream_address
from tailrace_schemas.records.results import Start
from tailrace_schemas.records.tokens import Opened

STREAMS_PER_PASS = 20_000
# For gaps up to this long, reading through the log costs less than seeking.
LONGEST_GAP_MS = 2 * CLOCK_SKEW_MS
# An engine generates past a stop string until its abort arrives. A replay with other stops uses those tokens.
LATE_TOKENS_MS = 2000
# For up to this many ids, searching a frame's bytes is quicker than parsing it.
MAX_NEEDLES = 8
# The pipeline has sent such records to the dead letters, so they had no effect.
_UNREADABLE = (BadRecord, LookupError, TypeError, ValueError)


@dataclass(slots=True)
class _Wanted:
    number: int
    address: StreamAddress
    cursor: EventCursor = field(default_factory=EventCursor)
    opened: bool = False
    is_stored: bool = False


@dataclass
class Gathered:
    """Everything that the log has of a stream, as JSON values."""

    id: str
    cursor: EventCursor
    opened: list[Any] = field(default_factory=list)
    # Only a stored stream has this, from the database.
    start: Start | None = None
    entries: list[Any] = field(default_factory=list)
    events: list[Any] = field(default_factory=list)


async def gather(
    cluster: Cluster, database: Database, db: sqlite3.Connection, ids: Iterable[str]
) -> AsyncIterator[Gathered]:
    """Yield what the log has of each stream. `ids` must be in the order in which the streams began."""
    db.execute("CREATE TABLE pieces (stream INTEGER, part TEXT, value BLOB)")
    db.execute("CREATE INDEX by_stream ON pieces (stream)")
    for wanted in _passes(ids):
        await _Pass(cluster, db, wanted).run()
        for stream_id, stream in wanted.items():
            gathered = Gathered(stream_id, stream.cursor)
            query = "SELECT part, value FROM pieces WHERE stream = ? ORDER BY rowid"
            for part, value in db.execute(query, (stream.number,)):
                getattr(gathered, part).append(loads(value))
            if stream.is_stored:
                gathered.start = (await database.read(starts_of, [stream_id])).get(stream_id)
            yield gathered
        db.execute("DELETE FROM pieces")


def _passes(ids: Iterable[str]) -> Iterator[dict[str, _Wanted]]:
    wanted: dict[str, _Wanted] = {}
    latest = 0
    for stream_id in ids:
        if address := stream_address(stream_id):
            if wanted and (len(wanted) >= STREAMS_PER_PASS or address.created_ms - latest > LONGEST_GAP_MS):
                yield wanted
                wanted = {}
            wanted[stream_id], latest = _Wanted(len(wanted), address), address.created_ms
    if wanted:
        yield wanted


class _Pass:
    def __init__(self, cluster: Cluster, db: sqlite3.Connection, wanted: dict[str, _Wanted]) -> None:
        self._cluster, self._db, self._wanted = cluster, db, wanted
        # The streams of the lane that is being read, and the ids of those that still lack records.
        self._streams: dict[str, _Wanted] = {}
        self._awaited: set[str] = set()

    async def run(self) -> None:
        """Read `clean` first, so that the tokens that led to each of its events are already in the log."""
        await self._read(Topic.CLEAN, self._take_events, lambda stream: True)
        await self._read(Topic.TOKENS, self._take_entries, lambda stream: stream.cursor.last is not None)

    async def _read(
        self, topic: Topic, take: Callable[[WholeRecord], None], needs: Callable[[_Wanted], bool]
    ) -> None:
        lanes: defaultdict[int, dict[str, _Wanted]] = defaultdict(dict)
        for stream_id, stream in self._wanted.items():
            lane = stream.address.tokens_lane if topic is Topic.TOKENS else stream.address.clean_lane
            if needs(stream) and lane < self._cluster.partitions(topic):
                lanes[lane][stream_id] = stream
        for lane, streams in lanes.items():
            self._streams, self._awaited = streams, set(streams)
            await self._read_lane(Reader(self._cluster, topic, lane), take)

    async def _read_lane(self, reader: Reader, take: Callable[[WholeRecord], None]) -> None:
        needles = [name.encode() for name in self._streams] if len(self._streams) <= MAX_NEEDLES else [b""]
        since = min(stream.address.created_ms for stream in self._streams.values())
        until = 0
        async for messages in scan(reader, self._cluster, since):
            for message in messages:
                if self._awaited:
                    until = message.timestamp + LATE_TOKENS_MS
                elif message.timestamp > until:
                    return
                if any(needle in message.value for needle in needles):
                    with contextlib.suppress(*_UNREADABLE):
                        take(message)

    def _keep(self, stream: _Wanted, part: str, value: Any) -> None:
        self._db.execute("INSERT INTO pieces VALUES (?, ?, ?)", (stream.number, part, encode(value)))

    def _take_events(self, message: WholeRecord) -> None:
        for row in decode_frame(message.value, "events"):
            try:
                stream_id, number, choice, kind, payload = row
                if (stream := self._streams.get(stream_id)) and stream.cursor.takes(number, kind, payload):
                    self._keep(stream, "events", (choice, kind, payload))
                    if stream.cursor.last:
                        self._awaited.discard(stream_id)
            except _UNREADABLE:
                continue

    def _take_entries(self, message: WholeRecord) -> None:
        for entry in decode_frame(message.value, "entries"):
            with contextlib.suppress(*_UNREADABLE):
                if entry["type"] == "step":
                    self._take_rows(entry["rows"], entry["t"])
                elif (stream := self._streams.get(entry["id"])) and entry["type"] != "watched":
                    if entry["type"] != "opened":
                        self._keep_entry(entry.pop("id"), entry["t"], entry)
                    elif not stream.opened:
                        stream.is_stored, stream.opened = validate(Opened, entry).keep, True
                        self._keep(stream, "opened", entry)

    def _take_rows(self, rows: list[Any], t: float) -> None:
        for row in rows:
            try:
                if row[0] in self._streams:
                    self._keep_entry(row[0], t, [t, *row[1:], None][:6])
            except _UNREADABLE:
                continue

    def _keep_entry(self, stream_id: str, t: float, entry: Any) -> None:
        stream = self._streams[stream_id]
        if stream.opened:
            self._keep(stream, "entries", entry)
            # The last event has the time of the entry that caused it.
            if stream.cursor.last and t == stream.cursor.last.payload["t"]:
                self._awaited.discard(stream_id)
