"""Finds records by key in one lane of `results`.

The index reads only the offset ranges that lookups need, and notes each key's offsets in a temporary SQLite
file. All lookups share what any of them has read, even one that timed out, and the fetches in flight.
"""

import asyncio
import sqlite3
import time
from collections.abc import Callable, Coroutine, Hashable, MutableMapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

from cachetools import LRUCache

from tailrace_runtime.concurrency import SharedCall
from tailrace_runtime.kafka.bookmarks import CHECK_INTERVAL_S, LossCheck, bookmark
from tailrace_runtime.kafka.chunks import Assembler, RawRecord, WholeRecord, whole_key
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.reader import FETCH_BYTES, SMALL_FETCH_BYTES, Reader
from tailrace_runtime.kafka.topics import Topic
from tailrace_schemas.records.snapshots import Bookmark

T = TypeVar("T")
# The cache's keys are an index and an offset.
RecordCache: TypeAlias = MutableMapping[tuple["LaneIndex", int], RawRecord]
# This is enough for the records of all fetches in flight.
CACHE_BYTES = 4 << 20
REQUESTS_IN_FLIGHT = 4
# Times are rounded down to this step, so that lookups of nearby times share one request to Kafka.
TIME_STEP_MS = 1000


class _Range(NamedTuple):
    start: int
    end: int


def record_cache() -> RecordCache:
    return LRUCache(CACHE_BYTES, getsizeof=lambda record: min(len(record.value) + 500, CACHE_BYTES))


class LaneIndex:
    def __init__(self, cluster: Cluster, lane: int, cache: RecordCache) -> None:
        self._cluster, self.lane, self._cache = cluster, lane, cache
        # This returns the lane's end, or None if the lane has lost records, which invalidates this index.
        self.present_end = SharedCall(self._present_end)
        # The offset ranges that have been read, in order.
        self._ranges: list[_Range] = []
        self._offsets_by_time: LRUCache[int, int] = LRUCache(4096)
        self._in_flight: dict[Hashable, asyncio.Task[Any]] = {}
        self._request_slots = asyncio.Semaphore(REQUESTS_IN_FLIGHT)
        self._furthest: Bookmark | None = None
        self._loss_check = LossCheck(cluster, Topic.RESULTS, lane)
        self._checked_at = 0.0
        self._db = sqlite3.connect("")
        self._db.executescript(
            """
            PRAGMA journal_mode = OFF;
            CREATE TABLE records (key BLOB, offset INTEGER, written INTEGER, PRIMARY KEY (key, offset))
                WITHOUT ROWID;
            CREATE INDEX by_age ON records (written);
            """
        )

    async def find(
        self, key: bytes, since_ms: float, until_ms: float, end: int, hold_memory: Callable[[int], None]
    ) -> WholeRecord | None:
        """Return the key's first whole value. Fetch only between the two times, and only up to `end`."""
        start: int | None = None
        assembler = Assembler()
        tried: set[int] = set()
        finished = False
        while True:
            if offsets := [offset for offset in self._offsets(key) if offset not in tried]:
                tried.update(offsets)
                for offset in offsets:
                    record = await self._record(offset)
                    if record and whole_key(record) == key:
                        hold_memory(len(record.value))
                        if whole := assembler.add(record):
                            return whole
            elif start is None:
                start = await self._offset_at(since_ms, end)
            elif finished or (position := self._first_unread(start)) >= end:
                return None
            else:
                records = await self._fetch(position)
                finished = all(record.timestamp > until_ms for record in records)

    def forget(self, before_ms: float) -> None:
        with self._db:
            self._db.execute("DELETE FROM records WHERE written < ?", (before_ms,))

    async def _present_end(self) -> int | None:
        furthest = self._furthest
        end = await Reader(self._cluster, Topic.RESULTS, self.lane, SMALL_FETCH_BYTES).end_offset()
        if furthest and (end <= furthest.offset or time.monotonic() - self._checked_at > CHECK_INTERVAL_S):
            if await self._loss_check.find_loss(furthest) or not await self._loss_check.holds(furthest):
                return None
            self._checked_at = time.monotonic()
        return end

    def _offsets(self, key: bytes) -> list[int]:
        rows = self._db.execute("SELECT offset FROM records WHERE key = ? ORDER BY offset", (key,))
        return [offset for (offset,) in rows]

    def _first_unread(self, offset: int) -> int:
        return next((end for start, end in self._ranges if start <= offset < end), offset)

    async def _offset_at(self, time_ms: float, end: int) -> int:
        rounded = int(time_ms // TIME_STEP_MS * TIME_STEP_MS)
        if (offset := self._offsets_by_time.get(rounded)) is not None:
            return offset

        async def ask() -> int:
            reader = Reader(self._cluster, Topic.RESULTS, self.lane, SMALL_FETCH_BYTES)
            if found := await reader.first_since(rounded):
                self._offsets_by_time[rounded] = found.offset
            return found.offset if found else end

        return await self._share(("time", rounded), ask)

    async def _record(self, offset: int) -> RawRecord | None:
        async def read() -> RawRecord | None:
            # The fetch that ran before this one may have cached the record.
            if record := self._cache.get((self, offset)):
                return record
            records = await self._read(offset, SMALL_FETCH_BYTES)
            return records[0] if records and records[0].offset == offset else None

        return self._cache.get((self, offset)) or await self._share(("record", offset), read)

    async def _fetch(self, offset: int) -> list[RawRecord]:
        return await self._share(("range", offset), lambda: self._read(offset, FETCH_BYTES))

    async def _read(self, offset: int, size: int) -> list[RawRecord]:
        reader = Reader(self._cluster, Topic.RESULTS, self.lane, size)
        reader.seek(offset)
        records = await reader.fetch_records()
        with self._db:
            rows = [(whole_key(record), record.offset, record.timestamp) for record in records]
            self._db.executemany("INSERT OR IGNORE INTO records VALUES (?, ?, ?)", rows)
        self._cache.update({(self, record.offset): record for record in records})
        self._note_read(offset, reader.offset)
        if records and (self._furthest is None or records[-1].offset > self._furthest.offset):
            self._furthest = bookmark(records[-1]) or self._furthest
            self._loss_check.note(records[-1])
        return records

    def _note_read(self, start: int, end: int) -> None:
        merged: list[_Range] = []
        for read_range in sorted([*self._ranges, _Range(start, end)]):
            if merged and read_range.start <= merged[-1].end:
                merged[-1] = _Range(merged[-1].start, max(merged[-1].end, read_range.end))
            else:
                merged.append(read_range)
        self._ranges = merged

    async def _share(self, question: Hashable, ask: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Share one call among all who ask the same question. It goes on even if the first caller leaves."""
        if question not in self._in_flight:
            await self._request_slots.acquire()
            if question in self._in_flight:
                self._request_slots.release()
            else:
                self._in_flight[question] = task = asyncio.create_task(ask())
                task.add_done_callback(lambda _: self._on_answer(question))
        answer: T = await asyncio.shield(self._in_flight[question])
        return answer

    def _on_answer(self, question: Hashable) -> None:
        task = self._in_flight.pop(question)
        self._request_slots.release()
        if not task.cancelled():
            # Otherwise asyncio logs the error if no caller is waiting for it.
            task.exception()
