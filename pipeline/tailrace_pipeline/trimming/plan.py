"""Finds, for each lane, the offset below which no running stream, live reader or recovery needs anything.

For `tokens` and `snapshots`, a lane's checkpoint says that. For the other topics it takes *samples*: how far
each lane had been read at some moment, and where the `tokens` lanes ended just afterwards. Every stream with
a record before a sample was opened before those ends. So once no checkpoint has such a stream open, the lane
can be trimmed up to the sample. No clock takes part, so a wrong one does no harm.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import TypeAlias

from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.kafka.trimming import TopicLane
from tailrace_schemas.records.heartbeats import Heartbeat, LaneCheckpoint

Offsets: TypeAlias = dict[TopicLane, int]
# Beyond this many samples, every other old one is dropped.
MAX_SAMPLES = 128
_READ_BY = {"engine": Topic.REQUESTS, "gateway": Topic.CLEAN, "dispatcher": Topic.CLEAN}


@dataclass
class _Reader:
    lane: TopicLane
    offset: int
    # A gateway also needs the records that its requests name as their prefixes.
    prefixes: Offsets = field(default_factory=dict)
    silent_rounds: int = 0


class TrimPlanner:
    def __init__(self, patience: int) -> None:
        """A silent reader may be frozen, so it counts for `patience` more rounds."""
        self._patience = patience
        self._readers: dict[str, _Reader] = {}
        self._checkpoints: dict[str, list[LaneCheckpoint]] = {}
        self._recent_ends: deque[Offsets] = deque(maxlen=patience)
        self._samples: list[Offsets] = []

    def hear(self, beat: Heartbeat) -> None:
        if beat.role == "pipeline":
            self._checkpoints[beat.id] = beat.checkpoints
        elif beat.state == "gone" and beat.role != "engine":
            # A request may still be on its way to an engine that has gone, but no event to a gateway.
            self._readers.pop(beat.id, None)
        elif beat.role in _READ_BY and beat.lanes and beat.state != "waiting":
            earlier = self._readers.get(beat.id)
            offset = beat.read_offset or (earlier.offset if earlier else 0)
            if earlier or beat.state not in ("gone", "crashed"):
                prefixes = {
                    TopicLane(Topic.REQUESTS, int(lane)): at for lane, at in beat.prefix_offsets.items()
                }
                self._readers[beat.id] = _Reader(
                    TopicLane(_READ_BY[beat.role], beat.lanes[0]), offset, prefixes
                )

    def plan(self, ends: Offsets, tokens_ends: Offsets) -> Offsets:
        """Make one round's plan. First read `ends`, then the heartbeats, and then `tokens_ends`."""
        self._add_sample(ends | tokens_ends)
        checkpoints = self._take_checkpoints(tokens_ends)
        plan: Offsets = {}
        for lane, checkpoint in checkpoints.items():
            plan[lane] = _needed_from(checkpoint, lane)
            plan[TopicLane(Topic.SNAPSHOTS, lane.lane)] = checkpoint.snapshot
        for lane in ends:
            if lane.topic is Topic.SNAPSHOTS:
                continue
            needed = {one: _needed_from(checkpoints.get(one), lane) for one in tokens_ends}
            for sample in reversed(self._samples):
                if all(sample.get(one, 0) <= offset for one, offset in needed.items()):
                    named = [one.prefixes[lane] for one in self._readers.values() if lane in one.prefixes]
                    plan[lane] = min([sample.get(lane, 0), *self._offsets_of_readers(lane), *named])
                    break
        return plan

    def _add_sample(self, ends: Offsets) -> None:
        if self._recent_ends and any(end < self._recent_ends[-1].get(lane, 0) for lane, end in ends.items()):
            # Kafka has lost records, so earlier offsets may belong to new ones.
            self._recent_ends.clear()
            self._samples.clear()
        self._recent_ends.append(ends)
        sample = {lane: min(self._offsets_of_readers(lane) or [self._unread(lane)]) for lane in ends}
        sample = {lane: min(offset, ends[lane]) for lane, offset in sample.items()}
        if sample not in self._samples[-1:]:
            self._samples.append(sample)
        if len(self._samples) > MAX_SAMPLES:
            del self._samples[1 : MAX_SAMPLES // 2 : 2]
        for reader in self._readers.values():
            reader.silent_rounds += 1
        self._readers = {
            name: one for name, one in self._readers.items() if one.silent_rounds <= self._patience
        }

    def _offsets_of_readers(self, lane: TopicLane) -> list[int]:
        return [reader.offset for reader in self._readers.values() if reader.lane == lane]

    def _unread(self, lane: TopicLane) -> int:
        """Return the sample for a lane that has no reader. A request there may have no `opened` entry yet."""
        if lane.topic is not Topic.REQUESTS:
            return self._recent_ends[-1][lane]
        return self._recent_ends[0].get(lane, 0) if len(self._recent_ends) == self._patience else 0

    def _take_checkpoints(self, tokens_ends: Offsets) -> dict[TopicLane, LaneCheckpoint]:
        """Return those heard in this round. If two workers claim a lane, the older checkpoint counts."""
        heard = [checkpoint for checkpoints in self._checkpoints.values() for checkpoint in checkpoints]
        self._checkpoints.clear()
        return {
            lane: checkpoint
            for checkpoint in sorted(heard, key=lambda checkpoint: -checkpoint.offset)
            if checkpoint.offset <= tokens_ends.get(lane := TopicLane(Topic.TOKENS, checkpoint.lane), -1)
        }


def _needed_from(checkpoint: LaneCheckpoint | None, lane: TopicLane) -> int:
    """Return the `tokens` offset below which no stream that uses `lane` was opened and is still open."""
    if checkpoint is None:
        return 0
    return min([checkpoint.offset, *(one.offset for one in checkpoint.oldest if str(lane) in one.lanes)])
