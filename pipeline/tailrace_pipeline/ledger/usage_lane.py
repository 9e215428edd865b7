"""Takes one lane of `metrics` into the database.

The lane's position is saved with its rows, and not in Kafka. So a database that was restored from a backup,
or is new, gets whatever it lacks.
"""

import asyncio
import contextlib
import logging
import time

from sqlalchemy import Connection, select

from tailrace_pipeline.faust.app import FaustLane
from tailrace_pipeline.faust.seeking import Seeker
from tailrace_pipeline.ledger.counting import Ended, count, read_record
from tailrace_runtime.clock import CLOCK_SKEW_MS
from tailrace_runtime.database.connection import DatabaseFailed
from tailrace_runtime.database.database import Database
from tailrace_runtime.database.statements import upsert
from tailrace_runtime.database.tables import progress
from tailrace_runtime.encoding.records import BadRecord, decode, encode, validate
from tailrace_runtime.kafka.bookmarks import CHECK_INTERVAL_S, LossCheck, bookmark
from tailrace_runtime.kafka.chunks import RawRecord
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.reader import Reader
from tailrace_runtime.kafka.topics import Topic
from tailrace_schemas.records.queue import Progress

log = logging.getLogger("tailrace.pipeline")
# A transaction runs on the event loop that the streams need too, so it is kept short.
ROWS_AT_ONCE = 200
GATHER_S = 0.25


class UsageLane:
    def __init__(self, cluster: Cluster, database: Database, number: int, faust: FaustLane) -> None:
        self._database, self._number, self._source = database, number, f"{Topic.METRICS}/{number}"
        self._seeker = Seeker(self, faust, Reader(cluster, Topic.METRICS, number))
        self._loss_check = LossCheck(cluster, Topic.METRICS, number)
        # The offset of the next record to take. It is None until the saved position has been read.
        self.wanted: int | None = None
        self._saved: Progress | None = None
        self._last: RawRecord | None = None
        self._ended: list[Ended] = []
        self._has_records, self._is_full = asyncio.Event(), asyncio.Event()

    @property
    def lag(self) -> int:
        return max(self._seeker.faust.end - (self._saved.floor if self._saved else 0), 0)

    @property
    def is_full(self) -> bool:
        return self._is_full.is_set()

    def process(self, record: RawRecord) -> bool:
        if not self._seeker.is_next(record):
            return False
        self.wanted, self._last = record.offset + 1, record
        self._loss_check.note(record)
        self._has_records.set()
        try:
            self._ended += filter(None, [read_record(record)])
        except BadRecord as error:
            log.warning(
                "Not counting offset %d of lane %d of metrics: %s", record.offset, self._number, error
            )
        if len(self._ended) >= ROWS_AT_ONCE:
            self._is_full.set()
        return True

    async def skip_to(self, offset: int, *, expired: bool) -> None:
        if expired and self.wanted:
            log.error("Records of lane %d of metrics expired before they were counted", self._number)
        self.wanted = offset

    async def follow(self) -> None:
        """Keep Faust at the wanted record."""
        while True:
            if await self._seeker.watch(is_paused=self.is_full):
                await self._seeker.seek()

    async def save(self) -> None:
        """Write what has been taken, and check the position against the database's and the log."""
        checked_at = 0.0
        while True:
            with contextlib.suppress(DatabaseFailed):
                if self._last or self._saved is None or time.monotonic() - checked_at > CHECK_INTERVAL_S:
                    await self._write()
                if time.monotonic() - checked_at > CHECK_INTERVAL_S:
                    await self._check_log()
                    checked_at = time.monotonic()
            if self._database.problem:
                await asyncio.sleep(GATHER_S)
            with contextlib.suppress(TimeoutError):
                if self._saved is not None and not self._last:
                    self._has_records.clear()
                    await asyncio.wait_for(self._has_records.wait(), CHECK_INTERVAL_S)
                await asyncio.wait_for(self._is_full.wait(), GATHER_S)

    async def _write(self) -> None:
        ended, last = list(self._ended), self._last
        new = Progress(floor=last.offset + 1, last_read=bookmark(last)) if last else None
        transact = self._database.write if new else self._database.read
        found = await transact(_count_after, self._source, self._saved, ended, new)
        if found != self._saved:
            # The database has been restored, or another worker or an unconfirmed write has gone ahead.
            self._saved = found
            self._go_to(found.floor)
            return
        self._saved, self._last = new or found, None if self._last is last else self._last
        del self._ended[: len(ended)]
        self._is_full.clear()

    async def _check_log(self) -> None:
        if lost := await self._loss_check.find_loss(self._saved.last_read if self._saved else None):
            offset = await self._loss_check.offset_after_loss(lost.timestamp - CLOCK_SKEW_MS)
            earlier = Progress(floor=offset, last_read=await self._loss_check.bookmark_before(offset))
            self._go_to(offset)
            await self._database.write(_count_after, self._source, self._saved, [], earlier)
            self._saved = earlier

    def _go_to(self, offset: int) -> None:
        self.wanted, self._last, self._ended = offset, None, []
        self._is_full.clear()
        self._seeker.request_seek()


def _count_after(
    connection: Connection, source: str, expected: Progress | None, ended: list[Ended], new: Progress | None
) -> Progress:
    """Return the saved position. If it is the expected one, count the records and save the new one."""
    value = connection.scalar(select(progress.c.progress).where(progress.c.source == source))
    found = validate(Progress, decode(value)) if value else Progress()
    if new and found == expected:
        count(connection, ended)
        row = {"source": source, "progress": encode(new)}
        connection.execute(upsert(connection, progress, ["progress"]), row)
    return found
