"""Finds the streams to erase. `tokens` has those that can be recorded, and `results` the stored ones."""

import contextlib
import math
import sqlite3
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import NamedTuple

from tailrace_gateway.erasing.targets import Targets, users_in
from tailrace_gateway.streams.queue import never_run_entry
from tailrace_runtime.encoding.records import BadRecord, decode, decode_frame, encode, validate
from tailrace_runtime.kafka.chunks import WholeRecord
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.reader import Reader
from tailrace_runtime.kafka.scanning import scan
from tailrace_runtime.kafka.topics import Topic
from tailrace_schemas.records.clean import cancellation
from tailrace_schemas.records.ids import stream_address
from tailrace_schemas.records.metrics import RequestMetrics
from tailrace_schemas.records.queue import ENTRIES, QueueEntry
from tailrace_schemas.records.results import Start
from tailrace_schemas.records.tokens import Opened

REASON = "erased"
# A stream's first records are written within this time of the one in its id.
BEGINS_WITHIN_MS = 300_000


class FoundStream(NamedTuple):
    id: str
    may_run: bool
    # The `queue` lane that has its queue entry, and the JSON of the entry that ends it if it has not begun.
    queue_lane: int | None
    never_run: bytes | None


class StreamSearch:
    def __init__(self, cluster: Cluster, db: sqlite3.Connection, targets: Targets) -> None:
        self._cluster, self._db, self._targets, self._needles = cluster, db, targets, targets.needles()
        # The batches that have not ended, by id, each with its lane of `queue`.
        self.batch_entries: dict[str, tuple[int, QueueEntry]] = {}
        # The ids of the batches to which the found streams belong.
        self.batches: set[str] = set()
        db.executescript(
            """
            CREATE TABLE found (id TEXT PRIMARY KEY, never_run BLOB) WITHOUT ROWID;
            CREATE TABLE ended (id TEXT PRIMARY KEY) WITHOUT ROWID;
            CREATE TABLE queued (id TEXT PRIMARY KEY, lane INTEGER) WITHOUT ROWID;
            """
        )

    async def run(self) -> None:
        """Scan `metrics` before `results`, since only it names the user of an old resumable stream."""
        for lane in range(self._cluster.partitions(Topic.QUEUE)):
            async for record in self._read(Topic.QUEUE, lane):
                with contextlib.suppress(BadRecord):
                    self._take_entry(lane, record)
        handlers = {
            Topic.METRICS: self._take_metrics,
            Topic.TOKENS: self._take_frame,
            Topic.RESULTS: self._take_stored,
        }
        for topic, take in handlers.items():
            for lane in range(self._cluster.partitions(topic)):
                if span := self._span(topic, lane):
                    async for record in self._read(topic, lane, *span):
                        with contextlib.suppress(BadRecord):
                            take(record)

    def add(self, ids: Iterable[str]) -> None:
        self._db.executemany("INSERT OR IGNORE INTO found VALUES (?, NULL)", ((one,) for one in ids))

    def has(self, stream_id: str) -> bool:
        return self._is_in("found", stream_id)

    def found(self) -> Iterator[FoundStream]:
        query = "SELECT id, id NOT IN ended, lane, never_run FROM found LEFT JOIN queued USING (id)"
        return map(FoundStream._make, self._db.execute(query))

    def _is_in(self, table: str, stream_id: str) -> bool:
        return self._db.execute(f"SELECT 1 FROM {table} WHERE id = ?", (stream_id,)).fetchone() is not None

    def _span(self, topic: Topic, lane: int) -> tuple[float, float] | None:
        """Return the times between which to read a lane. A stream's id gives its lanes and start time."""
        targets = self._targets
        if targets.is_by_owner or targets.batches:
            return 0, math.inf
        times, until_ms = [], 0.0
        for stream_id in targets.streams if topic is not Topic.METRICS else ():
            address = stream_address(stream_id)
            if address and lane == (address.tokens_lane if topic is Topic.TOKENS else address.clean_lane):
                times.append(address.created_ms)
                # A queued stream may have begun at any time, so the lane is read to its end.
                wait_ms = math.inf if self._is_in("queued", stream_id) else BEGINS_WITHIN_MS
                until_ms = max(until_ms, address.created_ms + wait_ms)
        return (min(times), until_ms) if times else None

    async def _read(
        self, topic: Topic, lane: int, since_ms: float = 0, until_ms: float = math.inf
    ) -> AsyncIterator[WholeRecord]:
        async for records in scan(Reader(self._cluster, topic, lane), self._cluster, since_ms):
            for record in records:
                yield record
            if records and all(record.timestamp > until_ms for record in records):
                return

    def _may_name_a_target(self, record: WholeRecord) -> bool:
        return any(needle in record.value for needle in self._needles)

    def _is_wanted(self, stream_id: str, about: Opened | RequestMetrics) -> bool:
        targets = self._targets
        is_named = stream_id in targets.streams or about.batch_id in targets.batches
        other_users = about.other_users if isinstance(about, Opened) else []
        is_wanted = is_named or targets.owns(about.key_name, [about.user, *other_users])
        if is_wanted and about.batch_id:
            self.batches.add(about.batch_id)
        return is_wanted

    def _take_entry(self, lane: int, record: WholeRecord) -> None:
        if not (key := record.key.decode(errors="replace")).startswith(ENTRIES):
            return
        entry_id = key.removeprefix(ENTRIES)
        if not record.value:
            self.batch_entries.pop(entry_id, None)
            self._db.execute("DELETE FROM queued WHERE id = ?", (entry_id,))
        elif (entry := validate(QueueEntry, decode(record.value))).kind == "batch":
            self.batch_entries[entry_id] = lane, entry
        else:
            self._db.execute("INSERT OR IGNORE INTO queued VALUES (?, ?)", (entry_id, lane))

    def _take_metrics(self, record: WholeRecord) -> None:
        if self._may_name_a_target(record):
            metrics_record = validate(RequestMetrics, decode(record.value))
            if self._is_wanted(metrics_record.request_id, metrics_record):
                self._db.execute("INSERT OR IGNORE INTO ended VALUES (?)", (metrics_record.request_id,))

    def _take_frame(self, record: WholeRecord) -> None:
        if b'"opened"' not in record.value or not self._may_name_a_target(record):
            return
        for entry in decode_frame(record.value, "entries"):
            with contextlib.suppress(BadRecord):
                if isinstance(entry, dict) and entry.get("type") == "opened":
                    opened = validate(Opened, entry)
                    if self._is_wanted(opened.id, opened):
                        self.add([opened.id])

    def _take_stored(self, record: WholeRecord) -> None:
        stream_id, _, part = record.key.decode(errors="replace").partition("/")
        if part in ("begun", "result"):
            self._db.execute("UPDATE found SET never_run = NULL WHERE id = ?", (stream_id,))
        elif part == "start" and self._is_in("ended", stream_id):
            self.add([stream_id])
        elif part == "start" and self._may_name_a_target(record):
            start = validate(Start, decode(record.value))
            # Start records of older releases have no `users`, but a response echoes its request's fields.
            users = [*start.users, *users_in(start.head.view.get("echo"))]
            is_owned = self._targets.owns(start.key_name, users)
            if is_owned or stream_id in self._targets.streams:
                waits = start.queued is not None and self._is_in("queued", stream_id)
                never_run = encode(never_run_entry(start, cancellation(REASON))) if waits else None
                self._db.execute("INSERT OR REPLACE INTO found VALUES (?, ?)", (stream_id, never_run))
