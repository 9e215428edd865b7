"""Runs one lane: reads it, writes what its core puts out, and makes checkpoints."""

import asyncio
import contextlib
import logging
import time
from dataclasses import dataclass
from typing import Any

from tailrace_pipeline import instruments
from tailrace_pipeline.core.lane import Lane
from tailrace_pipeline.group import Commit, Group
from tailrace_pipeline.publish import publish, publish_slowly
from tailrace_pipeline.supervisor import Supervisor
from tailrace_pipeline.vocabularies import Vocabularies
from tailrace_runtime.clock import now_ms
from tailrace_runtime.codec import BadRecord, decode, decode_frame, encode, validate
from tailrace_runtime.kafka.chunks import Message
from tailrace_runtime.kafka.cluster import TRANSIENT, Cluster
from tailrace_runtime.kafka.dead_letters import set_aside
from tailrace_runtime.kafka.reader import Reader
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.kafka.writer import Writer
from tailrace_schemas.snapshots import Snapshot
from tailrace_schemas.tokens import Fenced

log = logging.getLogger("tailrace.pipeline")
NOTE_PREFIX = "snapshot:"
# A checkpoint is due when the lane has grown by several snapshots' worth, or by one's and time has passed.
BUSY_GROWTH_BYTES = 4 << 20
BUSY_GROWTH_FACTOR = 4
QUIET_INTERVAL_S = 10


@dataclass(frozen=True)
class Shared:
    """What the lanes of one worker share."""

    cluster: Cluster
    group: Group
    vocabularies: Vocabularies
    writer: Writer
    # For snapshots, which would hold tokens up.
    bulk_writer: Writer


@dataclass(slots=True)
class Batch:
    runner: "LaneRunner"
    frames: list[tuple[Message, list[Any]]]
    next_offset: int
    safe_offset: int
    processed: asyncio.Future[None]


class LaneRunner:
    def __init__(self, number: int, shared: Shared, supervisor: Supervisor) -> None:
        self.number, self._shared, self._supervisor = number, shared, supervisor
        self.lane = Lane(shared.vocabularies.get)
        self.reader = Reader(shared.cluster, Topic.TOKENS, number)
        self.running = False
        # The lane's state covers the values that end before `_next_offset`.
        self._next_offset = self._safe_offset = self._committed_offset = 0
        self._growth = self._snapshot_size = 0
        self._checkpoint_at = time.monotonic()

    async def run(self) -> None:
        """One batch at a time: what arrives meanwhile makes the next one larger."""
        await self._recover()
        self.reader.seek(self._safe_offset)
        self.running = True
        try:
            while True:
                messages = await self.reader.fetch()
                if frames := await self._decode(messages):
                    processed = asyncio.get_running_loop().create_future()
                    batch = Batch(self, frames, self.reader.offset, self.reader.safe_offset, processed)
                    self._shared.group.hand_over(batch)
                    await processed
                    await self._shared.writer.room()
        finally:
            self.running = False
            self.reader.close()

    def process(self, batch: Batch) -> None:
        """The body of the Faust agent."""
        if batch.processed.done():
            return
        try:
            lane, writer = self.lane, self._shared.writer
            for message, entries in batch.frames:
                for entry in entries:
                    lane.apply(entry)
                if lane.out.problems:
                    set_aside(writer, Topic.TOKENS, self.number, message, lane.out.problems[0])
                    lane.out.problems.clear()
                self._growth += len(message.value)
            publish(lane.out, writer, self._shared.cluster, self.number)
            instruments.RECORDS.inc(len(batch.frames))
            self._next_offset, self._safe_offset = batch.next_offset, batch.safe_offset
            batch.processed.set_result(None)
        except Exception as error:
            # Faust would skip the batch and go on.
            batch.processed.set_exception(error)

    def supervise(self) -> None:
        publish_slowly(self.lane.out, self._shared.writer)
        decisions = self._supervisor.decide(self.lane.streams.values(), now_ms())
        for decision in decisions:
            fields = decision.model_dump()
            self._shared.writer.add_to_frame(Topic.TOKENS, self.number, encode([fields]))
            log.warning("Stepping in", extra={"fields": fields})
            if isinstance(decision, Fenced):
                instruments.MIGRATIONS.labels(decision.reason).inc()

    @property
    def checkpoint_due(self) -> bool:
        if self._growth > max(BUSY_GROWTH_BYTES, BUSY_GROWTH_FACTOR * self._snapshot_size):
            return True
        worthwhile = self._growth > (self._snapshot_size if self.lane.streams else 0)
        return worthwhile and time.monotonic() - self._checkpoint_at > QUIET_INTERVAL_S

    async def checkpoint(self) -> None:
        """A crash anywhere before step 4 leaves the last checkpoint in force. Its successor then says some
        things twice, identically, and readers drop the repeats."""
        if self._safe_offset <= self._committed_offset:
            self._growth = 0
            return
        # 1. Freeze the state, with no wait between it and its offset.
        offset, snapshot = self._safe_offset, encode(self.lane.snapshot(self._next_offset))
        self._growth, self._snapshot_size, self._checkpoint_at = 0, len(snapshot), time.monotonic()
        # 2. All output up to that state is acknowledged.
        await self._shared.writer.flush()
        # 3. So is the snapshot.
        pointer = await self._shared.bulk_writer.write(Topic.SNAPSHOTS, self.number, snapshot)
        # 4. The commit names both. It fails if the lane has moved on to another worker.
        with contextlib.suppress(*TRANSIENT):
            await self._shared.group.commit(self.number, Commit(offset, f"{NOTE_PREFIX}{pointer}"))
            self._committed_offset = offset
            instruments.SNAPSHOTS.inc()

    async def _decode(self, messages: list[Message]) -> list[tuple[Message, list[Any]]]:
        """Also loads the models that new streams need, which the agent must not wait for."""
        frames = []
        for message in messages:
            if message.offset < self._next_offset:
                continue
            try:
                entries = decode_frame(message.value, "entries")
            except BadRecord as error:
                set_aside(self._shared.writer, Topic.TOKENS, self.number, message, error)
                entries = []
            for entry in entries:
                if isinstance(entry, dict) and isinstance(model_hash := entry.get("model_hash"), str):
                    await self._shared.vocabularies.need(model_hash)
            frames.append((message, entries))
        return frames

    async def _recover(self) -> None:
        commit = await self._read_commit()
        # After a rebalance that left the lane here, what is in memory is at least as new.
        if commit is None or commit.offset <= self._safe_offset:
            return
        lane, next_offset = Lane(self._shared.vocabularies.get), commit.offset
        # A commit that names no snapshot is an operator's, who wants to skip what lies before it.
        if commit.note.startswith(NOTE_PREFIX):
            if not (snapshot := await self._read_snapshot(commit.note.removeprefix(NOTE_PREFIX))):
                log.warning("Lane %d cannot use its snapshot, and replays its history instead", self.number)
                return
            next_offset = snapshot.next_offset
            lane.restore_ended(snapshot)
            for state in snapshot.streams:
                await self._shared.vocabularies.need(state.opened.model_hash)
                lane.restore_stream(state)
                await asyncio.sleep(0)
        log.info(
            "Lane %d resumes at offset %d with %d streams", self.number, commit.offset, len(lane.streams)
        )
        self.lane, self._next_offset = lane, next_offset
        self._safe_offset = self._committed_offset = commit.offset
        publish(lane.out, self._shared.writer, self._shared.cluster, self.number)

    async def _read_commit(self) -> Commit | None:
        while True:
            with contextlib.suppress(*TRANSIENT):
                return await self._shared.group.committed(self.number)
            await asyncio.sleep(0.2)

    async def _read_snapshot(self, pointer: str) -> Snapshot | None:
        with Reader(self._shared.cluster, Topic.SNAPSHOTS, self.number) as reader:
            if not (pointer.isdecimal() and (message := await reader.read_at(int(pointer)))):
                return None
        try:
            return validate(Snapshot, decode(message.value))
        except BadRecord as error:
            set_aside(self._shared.writer, Topic.SNAPSHOTS, self.number, message, error)
            return None
