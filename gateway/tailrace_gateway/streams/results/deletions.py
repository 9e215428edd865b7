"""Tracks which streams were deleted, by following the short topic `deletions`.

Each deletion is also marked in `results`, which alone has those of the first release. So if `deletions` is
new or has lost records, it is filled from `results` once, and a `Coverage` record marks it as complete.
"""

import asyncio
import contextlib
import logging
import sqlite3
import time

from tailrace_runtime.clock import now_ms
from tailrace_runtime.concurrency import SharedCall
from tailrace_runtime.encoding.records import BadRecord, decode, encode, validate
from tailrace_runtime.kafka.chunks import WholeRecord
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.dead_letters import send_to_dead_letters
from tailrace_runtime.kafka.follower import Follower
from tailrace_runtime.kafka.reader import SMALL_FETCH_BYTES, Reader
from tailrace_runtime.kafka.topics import HOUR_MS, Topic
from tailrace_runtime.kafka.writer import Writer
from tailrace_runtime.membership.heartbeats import Presence
from tailrace_schemas.records.deletions import Coverage
from tailrace_schemas.records.ids import stream_address
from tailrace_schemas.records.results import Deleted

log = logging.getLogger("tailrace.gateway")
COVERAGE_KEY = b"coverage"
# A wait for Kafka is interrupted this often, to check whether the topic still exists.
RECHECK_S = 2
UPKEEP_INTERVAL_S = 0.5
PURGE_INTERVAL_S = 3600
# The copy from `results` pauses this long between fetches, since it shares the event loop with streams.
COPY_PAUSE_S = 0.005


class Deletions:
    def __init__(self, cluster: Cluster, writer: Writer, presence: Presence) -> None:
        self._cluster, self._writer, self._presence = cluster, writer, presence
        self._follower = Follower(cluster, Topic.DELETIONS, 0)
        self._follower.on_loss = self._on_loss
        self._end = SharedCall(Reader(cluster, Topic.DELETIONS, 0, SMALL_FETCH_BYTES).end_offset)
        self._is_complete = False
        self._db = sqlite3.connect("")
        self._db.executescript(
            """
            PRAGMA journal_mode = OFF;
            CREATE TABLE deleted (id TEXT PRIMARY KEY, written INTEGER) WITHOUT ROWID;
            """
        )

    async def add(self, stream_id: str) -> None:
        await self._writer.write(Topic.DELETIONS, 0, encode(Deleted()), stream_id.encode())

    def has(self, stream_id: str) -> bool:
        return self._db.execute("SELECT 1 FROM deleted WHERE id = ?", (stream_id,)).fetchone() is not None

    async def catch_up(self) -> None:
        """Wait until `has` reflects every deletion that was acknowledged before this call.

        No deletion is acknowledged while the topic is missing, so what was read before stays complete.
        """
        while not (self._is_complete and self._cluster.problem(Topic.DELETIONS)):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(RECHECK_S):
                    await self._read_to_end()
                    while not self._is_complete:
                        await asyncio.sleep(0.005)
                    return

    async def join(self) -> None:
        """Seek to the start. Read one record first, so that a missing ACL fails startup with a message."""
        reader = Reader(self._cluster, Topic.DELETIONS, 0, SMALL_FETCH_BYTES)
        start = await reader.start_offset()
        await reader.record_at(start)
        await self._follower.seek(start)

    def _on_loss(self) -> None:
        self._is_complete = False

    async def _read_to_end(self) -> None:
        end = await self._end()
        while self._follower.offset < end or self._follower.why_stuck():
            await asyncio.sleep(0.005)

    async def follow(self) -> None:
        async for messages in self._follower.fetched():
            with self._db:
                for message in messages:
                    try:
                        self._take(message)
                    except BadRecord as error:
                        send_to_dead_letters(self._writer, Topic.DELETIONS, 0, message, error)

    def _take(self, message: WholeRecord) -> None:
        stream_id = message.key.decode(errors="replace")
        if message.key == COVERAGE_KEY:
            self._is_complete = validate(Coverage, decode(message.value)).complete
        elif not (address := stream_address(stream_id)):
            raise BadRecord("its key is no stream id")
        elif message.value:
            # A writer whose clock is behind must not make the deletion expire before the stream does.
            written_ms = max(message.timestamp, address.created_ms)
            self._db.execute("INSERT OR IGNORE INTO deleted VALUES (?, ?)", (stream_id, written_ms))
        else:
            self._db.execute("DELETE FROM deleted WHERE id = ?", (stream_id,))

    async def maintain(self) -> None:
        """Fill the topic when it is incomplete, and remove deletions that nothing needs any more."""
        purged_at = time.monotonic()
        while True:
            if not self._is_complete:
                await self._read_to_end()
            if not self._is_complete:
                await self._copy_from_results()
            elif time.monotonic() - purged_at > PURGE_INTERVAL_S and self._presence.is_leader:
                purged_at = time.monotonic()
                await self._purge()
            await asyncio.sleep(UPKEEP_INTERVAL_S)

    async def _copy_from_results(self) -> None:
        """Copy the deletion marks from `results`. Stop early if another process completes the copy."""
        for lane in range(self._cluster.partitions(Topic.RESULTS)):
            async for messages in Reader(self._cluster, Topic.RESULTS, lane).until():
                if self._is_complete:
                    return
                for message in messages:
                    stream_id, _, part = message.key.decode(errors="replace").partition("/")
                    if part == "deleted" and stream_address(stream_id):
                        self._writer.send(Topic.DELETIONS, 0, encode(Deleted()), stream_id.encode())
                await self._writer.flush(Topic.DELETIONS)
                await asyncio.sleep(COPY_PAUSE_S)
        if not self._is_complete:
            await self._writer.write(Topic.DELETIONS, 0, encode(Coverage(complete=True)), COVERAGE_KEY)
            log.info("%s now lists every deleted response", self._cluster.names[Topic.DELETIONS])

    async def _purge(self) -> None:
        """Write tombstones for deletions that are older than every record in `results` and `tokens`."""
        oldest_ms = now_ms()
        for topic in (Topic.RESULTS, Topic.TOKENS):
            for lane in range(self._cluster.partitions(topic)):
                if first := await Reader(self._cluster, topic, lane, SMALL_FETCH_BYTES).first_since(0):
                    oldest_ms = min(oldest_ms, first.timestamp)
        query = "SELECT id FROM deleted WHERE written < ?"
        for (stream_id,) in self._db.execute(query, (oldest_ms - HOUR_MS,)).fetchall():
            await self._writer.wait_for_capacity()
            self._writer.send(Topic.DELETIONS, 0, None, stream_id.encode())
