"""Knows which streams were deleted, without reading `results` from each one's time to its end.

Every deletion goes to `results`, and a copy to the short topic `deletions`. A gateway of the first release,
or one that the ACLs keep out, makes no copies. While one runs, the topic is marked as incomplete and lookups
read `results`. Afterwards one gateway reads all of `results`, copies what it finds, and marks it complete.
"""

import asyncio
import logging
import sqlite3
import time

from tailrace_runtime.clock import now_ms
from tailrace_runtime.codec import BadRecord, decode, encode, validate
from tailrace_runtime.errors import UserError
from tailrace_runtime.kafka.chunks import WholeRecord
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.dead_letters import set_aside
from tailrace_runtime.kafka.follower import Follower
from tailrace_runtime.kafka.outbox import Refused
from tailrace_runtime.kafka.reader import SMALL_FETCH_BYTES, Reader
from tailrace_runtime.kafka.topics import HOUR_MS, Topic
from tailrace_runtime.kafka.writer import Writer
from tailrace_runtime.presence import Presence
from tailrace_runtime.shared_call import SharedCall
from tailrace_schemas.deletions import Coverage
from tailrace_schemas.heartbeats import Heartbeat
from tailrace_schemas.ids import stream_address
from tailrace_schemas.results import Deleted

log = logging.getLogger("tailrace.gateway")
FEATURE = "deletions"
COVERAGE_KEY = b"coverage"
CATCH_UP_TIMEOUT_S = 2
UPKEEP_INTERVAL_S = 0.5
PURGE_INTERVAL_S = 3600
# Between two fetches of the long read, which shares its event loop with streams.
REST_S = 0.005


class Deletions:
    def __init__(self, cluster: Cluster, writer: Writer, presence: Presence) -> None:
        self._cluster, self._writer, self._presence = cluster, writer, presence
        self._follower = Follower(cluster, Topic.DELETIONS, 0)
        self._follower.on_loss = self._doubt
        self._end = SharedCall(Reader(cluster, Topic.DELETIONS, 0, SMALL_FETCH_BYTES).end_offset)
        self._enabled = self._complete = False
        # How often the mark was called into doubt, and how many of those doubts the topic has been told of.
        self._doubts = self._doubts_written = 0
        self._db = sqlite3.connect("")
        self._db.executescript(
            """
            PRAGMA journal_mode = OFF;
            CREATE TABLE deleted (id TEXT PRIMARY KEY, written INTEGER) WITHOUT ROWID;
            """
        )

    def enable(self) -> None:
        """Before the gateway's first heartbeat."""
        self._enabled = True
        if problem := self._cluster.problem(Topic.DELETIONS):
            self._disable(problem)

    def features(self) -> list[str]:
        return [FEATURE] if self._enabled else []

    def on_beat(self, beat: Heartbeat) -> None:
        if beat.role == "gateway" and FEATURE not in beat.features:
            self._doubt()

    async def add(self, stream_id: str) -> None:
        if not self._enabled:
            return
        record = (Topic.DELETIONS, 0, encode(Deleted()), stream_id.encode())
        if self._cluster.problem(Topic.DELETIONS):
            self._writer.send(*record)
            return
        try:
            await self._writer.write(*record)
        except Refused as refusal:
            self._disable(str(refusal))

    def has(self, stream_id: str) -> bool:
        return self._db.execute("SELECT 1 FROM deleted WHERE id = ?", (stream_id,)).fetchone() is not None

    async def knows_all(self) -> bool:
        """Whether `has` now answers for every deletion that was acknowledged before this call."""
        return await self._catch_up() and self._complete and self._doubts == self._doubts_written

    async def run(self) -> None:
        if not self._enabled:
            return
        try:
            await self._follower.seek(await Reader(self._cluster, Topic.DELETIONS, 0).start_offset())
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._follow())
                tasks.create_task(self._keep_up())
        except* UserError as refusals:
            self._disable(str(refusals.exceptions[0]))

    def _disable(self, reason: str) -> None:
        self._enabled = False
        log.warning(
            "Looking up an old stored response will be slow, as %s cannot be used: %s. Create it with "
            "`tailrace topics --create`, grant the ACLs that this prints, and restart the gateways",
            *(self._cluster.names[Topic.DELETIONS], reason.removesuffix(".")),
        )

    def _doubt(self) -> None:
        self._doubts += 1

    async def _catch_up(self) -> bool:
        if not self._enabled or self._cluster.problem(Topic.DELETIONS, 0) or self._follower.why_stuck():
            return False
        try:
            async with asyncio.timeout(CATCH_UP_TIMEOUT_S):
                end = await self._end()
                while self._follower.offset < end:
                    await asyncio.sleep(0.005)
        except (TimeoutError, UserError):
            return False
        return True

    async def _follow(self) -> None:
        async for messages in self._follower.fetched():
            with self._db:
                for message in messages:
                    try:
                        self._take(message)
                    except BadRecord as error:
                        set_aside(self._writer, Topic.DELETIONS, 0, message, error)

    def _take(self, message: WholeRecord) -> None:
        stream_id = message.key.decode(errors="replace")
        if message.key == COVERAGE_KEY:
            self._complete = validate(Coverage, decode(message.value)).complete
        elif not stream_address(stream_id):
            raise BadRecord("its key is no stream id")
        elif message.value:
            self._db.execute("INSERT OR IGNORE INTO deleted VALUES (?, ?)", (stream_id, message.timestamp))
        else:
            self._db.execute("DELETE FROM deleted WHERE id = ?", (stream_id,))

    async def _keep_up(self) -> None:
        purged_at = time.monotonic()
        while self._enabled:
            await asyncio.sleep(UPKEEP_INTERVAL_S)
            if (doubts := self._doubts) != self._doubts_written:
                if await self._catch_up():
                    if self._complete:
                        await self._mark(complete=False)
                    self._doubts_written = doubts
            elif not self._complete and self._is_in_charge():
                await self._copy_all()
            elif time.monotonic() - purged_at > PURGE_INTERVAL_S and self._is_in_charge():
                purged_at = time.monotonic()
                await self._purge()

    def _is_in_charge(self) -> bool:
        """The first of the gateways, when all of them make copies."""
        roster = self._presence.roster
        all_copy = all(FEATURE in beat.features for beat in roster.alive("gateway"))
        return roster.hearing and all_copy and self._presence.role == "gateway" and self._presence.is_first

    async def _mark(self, *, complete: bool) -> None:
        await self._writer.write(Topic.DELETIONS, 0, encode(Coverage(complete=complete)), COVERAGE_KEY)
        self._complete = complete

    async def _copy_all(self) -> None:
        if not await self._catch_up() or self._complete:
            return
        doubts = self._doubts
        for lane in range(self._cluster.partitions(Topic.RESULTS)):
            async for messages in Reader(self._cluster, Topic.RESULTS, lane).until():
                for message in messages:
                    stream_id, _, part = message.key.decode(errors="replace").partition("/")
                    if part == "deleted" and stream_address(stream_id):
                        self._writer.send(Topic.DELETIONS, 0, encode(Deleted()), stream_id.encode())
                await self._writer.flush(Topic.DELETIONS)
                await asyncio.sleep(REST_S)
                if self._doubts != doubts:
                    return
        if self._doubts == doubts:
            await self._mark(complete=True)
            log.info("%s now lists every deleted response", self._cluster.names[Topic.DELETIONS])

    async def _purge(self) -> None:
        """Has compaction remove the deletions that are older than all from which a stream can be shown."""
        oldest_ms = now_ms()
        for topic in (Topic.RESULTS, Topic.TOKENS):
            for lane in range(self._cluster.partitions(topic)):
                if first := await Reader(self._cluster, topic, lane, SMALL_FETCH_BYTES).first_since(0):
                    oldest_ms = min(oldest_ms, first.timestamp)
        query = "SELECT id FROM deleted WHERE written < ?"
        for (stream_id,) in self._db.execute(query, (oldest_ms - HOUR_MS,)).fetchall():
            await self._writer.room()
            self._writer.send(Topic.DELETIONS, 0, None, stream_id.encode())
