"""Rebuilds a lane's state from what its consumer group has committed."""

import asyncio
import logging
from typing import NamedTuple

from tailrace_pipeline.checkpoints import Checkpoints, Commit
from tailrace_pipeline.core.lane import LaneState
from tailrace_pipeline.cursor import Cursor
from tailrace_pipeline.vocabularies import Vocabularies
from tailrace_runtime.kafka.bookmarks import LossCheck
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.reader import Reader
from tailrace_runtime.kafka.topics import Topic
from tailrace_schemas.snapshots import Snapshot

log = logging.getLogger("tailrace.pipeline")


class Recovered(NamedTuple):
    state: LaneState
    cursor: Cursor
    # If the state is of a log that Kafka has lost, the time up to which that was read.
    lost_after_ms: int | None = None


class Recovery:
    def __init__(
        self, cluster: Cluster, lane: int, checkpoints: Checkpoints, vocabularies: Vocabularies
    ) -> None:
        self._lane, self._checkpoints, self._vocabularies = lane, checkpoints, vocabularies
        self._reader = Reader(cluster, Topic.TOKENS, lane)
        self._check = LossCheck(cluster, Topic.TOKENS, lane)

    async def newer_than(self, in_memory: Cursor, *, has_run: bool) -> Recovered | None:
        """None if the worker is to go on from what it has, which may be the lane's start."""
        commit = await self._checkpoints.last_commit()
        # After a rebalance that left the lane here, what is in memory is at least as new.
        if commit is None or commit.offset <= in_memory.safe:
            return None
        if not commit.is_checkpoint:
            offset = min(commit.offset, await self._reader.end_offset())
            cursor = Cursor(offset, offset, await self._check.bookmark_before(offset))
            return Recovered(LaneState(self._vocabularies.get), cursor)
        recovered = await self._from_checkpoint(commit)
        # A worker that has had the lane has dealt with any loss, and must not end those streams again.
        if recovered is None or (has_run and recovered.lost_after_ms is not None):
            self._checkpoints.committed = None
            return None
        return recovered

    async def _from_checkpoint(self, commit: Commit) -> Recovered | None:
        if not (found := await self._checkpoints.read_snapshot(commit)):
            log.warning("Lane %d cannot use its snapshot, and replays its entries instead", self._lane)
            return None
        snapshot, written_ms = found
        if last := snapshot.last_record:
            lost_after_ms = None if await self._check.holds(last) else last.timestamp
        else:
            # The first release's snapshots name no record.
            lost_after_ms = None if snapshot.next_offset <= await self._reader.end_offset() else written_ms
            last = await self._check.bookmark_before(snapshot.next_offset)
        cursor = Cursor(commit.offset, snapshot.next_offset, last)
        return Recovered(await self._restore(snapshot), cursor, lost_after_ms)

    async def _restore(self, snapshot: Snapshot) -> LaneState:
        state = LaneState(self._vocabularies.get)
        state.restore_ended(snapshot)
        for stream in snapshot.streams:
            await self._vocabularies.need(stream.opened.model_hash)
            state.restore_stream(stream)
            await asyncio.sleep(0)
        return state
