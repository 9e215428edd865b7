"""A checkpoint is a snapshot of a lane's open streams, and a commit of its offset that points to it."""

import asyncio
import contextlib
import logging
import math
import time
from typing import NamedTuple

from aiokafka import TopicPartition
from pydantic import BaseModel

from tailrace_pipeline.core.lane import LaneState
from tailrace_pipeline.faust.app import FaustLane
from tailrace_pipeline.worker import instruments
from tailrace_pipeline.worker.cursor import Cursor
from tailrace_pipeline.worker.outputs import Outputs
from tailrace_runtime.encoding.records import BadRecord, decode, encode, validate
from tailrace_runtime.kafka.clients import TRANSIENT
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.dead_letters import send_to_dead_letters
from tailrace_runtime.kafka.outbox import Refused
from tailrace_runtime.kafka.reader import Reader
from tailrace_runtime.kafka.registry import Registry
from tailrace_runtime.kafka.retention import retention_of
from tailrace_runtime.kafka.topics import Topic, group_id
from tailrace_runtime.kafka.trimming import TopicLane
from tailrace_runtime.kafka.writer import Writer
from tailrace_schemas.records.heartbeats import LaneCheckpoint, OpenStream
from tailrace_schemas.records.snapshots import Snapshot

log = logging.getLogger("tailrace.pipeline")
NOTE_PREFIX = "snapshot:"
_TAKEOVER = " takeover:"
# A checkpoint is due when the lane has grown by several snapshot sizes, or by one and some time has passed.
BUSY_GROWTH_BYTES = 4 << 20
BUSY_GROWTH_FACTOR = 4
QUIET_INTERVAL_S = 5
# After this long any growth is enough, so that the group's offsets show the lane's progress.
LONGEST_INTERVAL_S = 30
SNAPSHOT_TIMEOUT_S = 30


class TakeoverNote(BaseModel):
    """Records that a worker has taken the lane since the checkpoint. See `fatal_streams.py`."""

    # The stream that this worker is parsing alone, and the stream that its predecessor died parsing.
    trying: str | None = None
    suspect: str | None = None
    fatal: list[str] = []


class Commit(NamedTuple):
    offset: int
    note: str
    takeover: TakeoverNote | None = None

    @classmethod
    def parse(cls, offset: int, metadata: str) -> "Commit":
        note, _, takeover = metadata.partition(_TAKEOVER)
        return cls(offset, note, TakeoverNote.model_validate_json(takeover) if takeover else None)

    def metadata(self) -> str:
        return f"{self.note}{_TAKEOVER}{self.takeover.model_dump_json()}" if self.takeover else self.note

    @property
    def is_checkpoint(self) -> bool:
        """Return whether a worker made this commit. An operator's commit means to skip all before it."""
        return self.note.startswith(NOTE_PREFIX)


class Checkpoints:
    def __init__(
        self, cluster: Cluster, registry: Registry, lane: int, outputs: Outputs, snapshot_writer: Writer
    ) -> None:
        self._cluster, self._registry, self._lane = cluster, registry, lane
        self._outputs, self._snapshot_writer = outputs, snapshot_writer
        # Bytes read since the last checkpoint.
        self.growth = 0
        # The last checkpoint's offset, or None if the group's commit refers to a log that Kafka has lost.
        self.committed: int | None = 0
        # The commit has a takeover note, so the next checkpoint is wanted even if nothing has happened.
        self.has_takeover_note = False
        # The last checkpoint that this worker has written. The log may be trimmed up to what that needs.
        self.last: LaneCheckpoint | None = None
        # An idle lane gets one more snapshot at this time. That closes the segment with the earlier ones.
        self._close_segment_at = math.inf
        self._snapshot_size = 0
        self._tried_at = time.monotonic()

    def is_due(self, state: LaneState, cursor: Cursor) -> bool:
        if not self._has_changes(cursor):
            return False
        if self.growth > max(BUSY_GROWTH_BYTES, BUSY_GROWTH_FACTOR * self._snapshot_size):
            return True
        worthwhile = self.has_takeover_note or not state.streams or self.growth > self._snapshot_size
        return time.monotonic() - self._tried_at > (QUIET_INTERVAL_S if worthwhile else LONGEST_INTERVAL_S)

    async def write(self, state: LaneState, cursor: Cursor, faust: FaustLane) -> None:
        """Write a checkpoint. A crash before step 4 leaves the previous checkpoint in force.

        The next worker then repeats some output identically, and readers drop the repeats.
        """
        if not self._has_changes(cursor):
            return
        # 1. Capture the state, its output and its offset, with no `await` in between.
        self._outputs.write_all(state.out, self._lane)
        offset, last = cursor.safe, cursor.last_record
        snapshot = encode(state.snapshot(cursor.covered) | {"last_record": last and last.model_dump()})
        self.growth, self._snapshot_size, self._tried_at = 0, len(snapshot), time.monotonic()
        before, oldest = self.committed, _oldest_streams(state, self._lane)
        # 2. Wait until all output up to that state is safe, metrics and stored results included.
        await self._outputs.flush()
        # 3. Write the snapshot, and wait until Kafka has acknowledged it.
        try:
            pointer = await self._snapshot_writer.write(Topic.SNAPSHOTS, self._lane, snapshot)
        except Refused as refusal:
            log.warning("Lane %d has no checkpoint: %s", self._lane, refusal)
            return
        # 4. Commit the offset with a pointer to the snapshot. This fails if another worker has the lane.
        if await faust.commit(offset, f"{NOTE_PREFIX}{pointer}"):
            instruments.SNAPSHOTS.inc()
            self.has_takeover_note = False
            if self.committed == before:
                self.committed = offset
                self._note_written(
                    LaneCheckpoint(lane=self._lane, offset=offset, snapshot=pointer, oldest=oldest)
                )

    async def last_commit(self) -> Commit | None:
        """Fetch the group's commit. Only the admin client returns the note as well as the offset."""
        partition = TopicPartition(self._cluster.names[Topic.TOKENS], self._lane)
        while True:
            with contextlib.suppress(*TRANSIENT):
                async with self._cluster.admin() as admin:
                    group = group_id(self._cluster.settings)
                    commits = await admin.list_consumer_group_offsets(group, partitions=[partition])
                # A coordinator that is still loading answers with no partition, and not with an error.
                if commit := commits.get(partition):
                    return Commit.parse(commit.offset, commit.metadata or "") if commit.offset >= 0 else None
            await asyncio.sleep(0.2)

    async def read_snapshot(self, commit: Commit) -> tuple[Snapshot, int] | None:
        """Return the commit's snapshot and the time at which it was written, or None if it is unusable."""
        pointer, message = commit.note.removeprefix(NOTE_PREFIX), None
        if pointer.isdecimal() and Topic.SNAPSHOTS in self._cluster.found:
            with contextlib.suppress(TimeoutError):
                reader = Reader(self._cluster, Topic.SNAPSHOTS, self._lane)
                message = await asyncio.wait_for(reader.read_at(int(pointer)), SNAPSHOT_TIMEOUT_S)
        if message is None:
            return None
        try:
            snapshot = validate(Snapshot, decode(message.value))
        except BadRecord as error:
            send_to_dead_letters(self._outputs.writer, Topic.SNAPSHOTS, self._lane, message, error)
            return None
        # The pointer can lead to an older snapshot only if Kafka has lost the topic.
        return (snapshot, message.timestamp) if snapshot.next_offset >= commit.offset else None

    def _note_written(self, checkpoint: LaneCheckpoint) -> None:
        is_idle = self.last is not None and self.last.offset == checkpoint.offset
        segment_s = retention_of(self._registry).segment_ms / 1000
        self._close_segment_at = math.inf if is_idle else time.monotonic() + segment_s + 1
        self.last = checkpoint

    def _has_changes(self, cursor: Cursor) -> bool:
        if self.has_takeover_note or self.committed is None or time.monotonic() > self._close_segment_at:
            return True
        return cursor.safe > (self.last.offset if self.last else 0)


def _oldest_streams(state: LaneState, tokens_lane: int) -> list[OpenStream]:
    """Return the open streams that are the oldest to have records in some lane."""
    oldest: list[OpenStream] = []
    seen: set[tuple[Topic, int]] = set()
    for stream in state.streams.values():
        lanes = {(Topic.TOKENS, tokens_lane), (Topic.CLEAN, stream.lanes[0])}
        if request := stream.opened.request:
            lanes.add((Topic.REQUESTS, request.lane))
        if new := lanes - seen:
            seen |= new
            names = [str(TopicLane(*lane)) for lane in sorted(new)]
            oldest.append(OpenStream(id=stream.id, offset=stream.first_offset, lanes=names))
    return oldest
