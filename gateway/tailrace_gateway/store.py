"""Kept streams. Kafka's `results` topic holds them; this gateway only indexes where.

The index is a temporary SQLite file. It starts empty, and reaches back in a lane only as far as the ids that
have been asked for, so neither start-up nor memory grows with the history.
"""

import asyncio
import sqlite3
from dataclasses import dataclass, field

from tailrace_gateway.ports import Stored
from tailrace_runtime.clock import now_ms
from tailrace_runtime.codec import BadRecord, decode, encode, validate
from tailrace_runtime.kafka.chunks import Message
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.dead_letters import set_aside
from tailrace_runtime.kafka.reader import Reader
from tailrace_runtime.kafka.topics import HOUR_MS, Topic
from tailrace_runtime.kafka.writer import Writer
from tailrace_schemas.ids import StreamAddress, stream_address
from tailrace_schemas.results import Deleted, Result, Start

CLOCK_SKEW_MS = 60_000
FOLLOW_INTERVAL_S = 5
READERS_PER_LANE = 4


@dataclass
class _LaneIndex:
    tail: Reader
    # The index covers what was written from this time, which is this offset, to where `tail` is.
    since_ms: float = float("inf")
    since_offset: int = 0
    updating: asyncio.Lock = field(default_factory=asyncio.Lock)
    readers: asyncio.LifoQueue[Reader] = field(default_factory=asyncio.LifoQueue)


class Store:
    def __init__(self, cluster: Cluster, writer: Writer) -> None:
        self._cluster, self._writer = cluster, writer
        self._retention_ms = cluster.settings.store_retention_hours * HOUR_MS
        self._lanes: dict[int, _LaneIndex] = {}
        self._db = sqlite3.connect("")
        self._db.executescript(
            """
            PRAGMA journal_mode = OFF;
            CREATE TABLE records (key BLOB PRIMARY KEY, offset INTEGER, written INTEGER) WITHOUT ROWID;
            CREATE INDEX by_age ON records (written);
            """
        )

    def put_start(self, start: Start, lane: int) -> None:
        """Acknowledged with the writer's next flush."""
        self._writer.send(Topic.RESULTS, lane, encode(start), _key(start.head.id, "start"))

    async def delete(self, stream_id: str) -> None:
        if address := self._address(stream_id):
            await self._writer.write(
                Topic.RESULTS, address.clean_lane, encode(Deleted()), _key(stream_id, "deleted")
            )

    async def get(self, stream_id: str) -> Stored | None:
        """Catches up first, so that it sees whatever was acknowledged before the call."""
        if not (address := self._address(stream_id)):
            return None
        index = self._index(address.clean_lane)
        await self._update(index, address.created_ms - CLOCK_SKEW_MS)
        if self._offset(stream_id, "deleted") is not None:
            return None
        if not (message := await self._read(index, stream_id, "start")):
            return None
        try:
            start = validate(Start, decode(message.value))
            if not (result := await self._read(index, stream_id, "result")):
                return Stored(start, None)
            message = result
            return Stored(start, validate(Result, decode(message.value)).events)
        except BadRecord as error:
            set_aside(self._writer, Topic.RESULTS, address.clean_lane, message, error)
            return None

    async def run(self) -> None:
        """Keeps the lanes that are in use nearly caught up, and forgets what has expired."""
        while True:
            await asyncio.sleep(FOLLOW_INTERVAL_S)
            for index in list(self._lanes.values()):
                await self._update(index, index.since_ms)
            with self._db:
                expired = now_ms() - self._retention_ms - CLOCK_SKEW_MS
                self._db.execute("DELETE FROM records WHERE written < ?", (expired,))

    def _address(self, stream_id: str) -> StreamAddress | None:
        address = stream_address(stream_id)
        if address and address.clean_lane < self._cluster.partitions(Topic.RESULTS):
            return address if -CLOCK_SKEW_MS < now_ms() - address.created_ms < self._retention_ms else None
        return None

    def _index(self, lane: int) -> _LaneIndex:
        if lane not in self._lanes:
            self._lanes[lane] = _LaneIndex(Reader(self._cluster, Topic.RESULTS, lane))
            for _ in range(READERS_PER_LANE):
                self._lanes[lane].readers.put_nowait(Reader(self._cluster, Topic.RESULTS, lane))
        return self._lanes[lane]

    async def _update(self, index: _LaneIndex, since_ms: float) -> None:
        if since_ms < index.since_ms:
            await self._reach_back(index, since_ms)
        if index.since_ms < float("inf"):
            async with index.updating:
                async for messages in index.tail.until():
                    self._insert(messages)

    async def _reach_back(self, index: _LaneIndex, since_ms: float) -> None:
        """Outside the lock: it can take long, and lookups of newer streams need not wait for it."""
        with Reader(self._cluster, Topic.RESULTS, index.tail.lane) as reader:
            reader.seek(offset := await reader.offset_at(since_ms))
            if index.since_ms == float("inf"):
                index.tail.seek(offset)
            else:
                end = index.since_offset
                # A value in parts may begin before the end and finish after it.
                while reader.safe_offset < end:
                    before = reader.offset
                    self._insert(await reader.fetch(wait_ms=0))
                    if reader.offset <= before:
                        break
        if since_ms < index.since_ms:
            index.since_ms, index.since_offset = since_ms, offset

    def _insert(self, messages: list[Message]) -> None:
        with self._db:
            rows = [(message.key, message.first, message.timestamp) for message in messages]
            self._db.executemany("INSERT OR IGNORE INTO records VALUES (?, ?, ?)", rows)

    def _offset(self, stream_id: str, part: str) -> int | None:
        row = self._db.execute(
            "SELECT offset FROM records WHERE key = ?", (_key(stream_id, part),)
        ).fetchone()
        return None if row is None else int(row[0])

    async def _read(self, index: _LaneIndex, stream_id: str, part: str) -> Message | None:
        if (offset := self._offset(stream_id, part)) is None:
            return None
        reader = await index.readers.get()
        try:
            message = await reader.read_at(offset)
        finally:
            index.readers.put_nowait(reader)
        return message if message and message.key == _key(stream_id, part) else None


def _key(stream_id: str, part: str) -> bytes:
    return f"{stream_id}/{part}".encode()
