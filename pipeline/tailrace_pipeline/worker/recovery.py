"""Rebuilds a lane's state from what its consumer group has committed."""

import asyncio
import logging
from typing import NamedTuple

from tailrace_pipeline.core.lane import LaneState
from tailrace_pipeline.worker.checkpoints import Checkpoints, Commit
from tailrace_pipeline.worker.cursor import Cursor
from tailrace_pipeline.worker.fatal_streams import FatalStreamSearch
from tailrace_pipeline.worker.published import Published
from tailrace_runtime.kafka.bookmarks import LossCheck
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.reader import Reader
from tailrace_runtime.kafka.topics import Topic
from tailrace_schemas.records.snapshots import Bookmark, Snapshot

log = logging.getLogger("tailrace.pipeline")


class Recovered(NamedTuple):
    state: LaneState
    cursor: Cursor
    # If Kafka has lost the log that the state came from, this is the time up to which that log was read.
    lost_after_ms: int | None = None


class Recovery:
    def __init__(
        self,
        cluster: Cluster,
        lane: int,
        checkpoints: Checkpoints,
        published: Published,
        search: FatalStreamSearch,
    ) -> None:
        self._lane, self._checkpoints, self._published = lane, checkpoints, published
        self._search = search
        self._reader = Reader(cluster, Topic.TOKENS, lane)
        self._check = LossCheck(cluster, Topic.TOKENS, lane)

    async def newer_than(self, in_memory: Cursor, *, has_run: bool) -> Recovered | None:
        """Return the committed state, or None if the worker should keep the state that it has in memory."""
        commit = await self._checkpoints.last_commit() or Commit(0, "")
        # After a rebalance that left the lane here, what is in memory is at least as new.
        if has_run and commit.offset <= in_memory.safe:
            return None
        if not commit.is_checkpoint:
            offset = min(commit.offset, await self._reader.end_offset()) if commit.offset else 0
            cursor = Cursor(offset, offset, await self._check.bookmark_before(offset))
            return Recovered(await self._restore(commit, None, offset), cursor)
        if found := await self._checkpoints.read_snapshot(commit):
            snapshot, written_ms = found
            last, lost_after_ms = await self._check_log(snapshot, written_ms)
            # A worker that has had the lane has dealt with any loss, and must not end those streams again.
            if not (has_run and lost_after_ms is not None):
                cursor = Cursor(commit.offset, snapshot.next_offset, last)
                return Recovered(await self._restore(commit, snapshot, commit.offset), cursor, lost_after_ms)
        else:
            log.warning("Lane %d cannot use its snapshot, and replays its entries instead", self._lane)
        self._checkpoints.committed = None
        return None if has_run else Recovered(await self._restore(commit, None, 0), Cursor())

    async def _check_log(self, snapshot: Snapshot, written_ms: int) -> tuple[Bookmark | None, int | None]:
        """Return the snapshot's last record, and its time if Kafka has lost it."""
        if last := snapshot.last_record:
            return last, None if await self._check.holds(last) else last.timestamp
        # The first release's snapshots name no record.
        is_held = snapshot.next_offset <= await self._reader.end_offset()
        return await self._check.bookmark_before(snapshot.next_offset), None if is_held else written_ms

    async def _restore(self, commit: Commit, snapshot: Snapshot | None, start: int) -> LaneState:
        state = self._published.new_lane()
        state.fatal = await self._search.run(commit, snapshot, start)
        if snapshot:
            state.restore_ended(snapshot)
            for stream in snapshot.streams:
                await self._published.load_for(stream.opened)
                state.restore_stream(stream)
                await asyncio.sleep(0)
        return state
