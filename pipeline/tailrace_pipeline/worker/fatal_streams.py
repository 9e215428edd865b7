"""Finds a stream that kills every worker that reads it, as a plug-in's bug or a memory limit can.

A worker that takes a lane adds a note to the lane's commit, and its next checkpoint removes it. So a worker
that finds a note knows that its predecessor died soon after taking the lane. It then parses each stream by
itself, with no output, and notes the stream's id beforehand. If two workers in a row die while parsing the
same stream, that stream is fatal, and fails without being parsed.
"""

import asyncio
import contextlib
import logging
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from tailrace_pipeline.core.lane import LaneState
from tailrace_pipeline.faust.app import FaustLane
from tailrace_pipeline.worker.checkpoints import Commit, TakeoverNote
from tailrace_pipeline.worker.published import Published
from tailrace_runtime.encoding.json_values import loads
from tailrace_runtime.encoding.records import BadRecord, decode_frame, encode, validate
from tailrace_runtime.kafka.reader import Reader
from tailrace_schemas.records.snapshots import Snapshot, StreamState
from tailrace_schemas.records.tokens import Opened

log = logging.getLogger("tailrace.pipeline")
# A worker that gets this far through a backlog has made a checkpoint, from which the next search begins.
MAX_SEARCHED_BYTES = 16 << 20


@dataclass(slots=True)
class _History:
    """All that the lane holds of one stream from the last checkpoint on."""

    state: StreamState | None = None
    opened: Opened | None = None
    # Entries stay encoded until they are parsed, which takes far less memory.
    entries: list[bytes] = field(default_factory=list)

    @property
    def size(self) -> int:
        choices = self.state.choices if self.state else []
        return sum(map(len, self.entries)) + sum(len(choice.tokens) for choice in choices)


class FatalStreamSearch:
    def __init__(self, reader: Reader, faust: FaustLane, published: Published, lock: asyncio.Lock) -> None:
        self._reader, self._faust, self._published, self._lock = reader, faust, published, lock
        # True if the lane's commit has a note, which a checkpoint should remove.
        self.has_left_note = False

    async def run(self, commit: Commit, snapshot: Snapshot | None, start: int) -> set[str]:
        """Return the fatal streams among those in the snapshot and in the lane from the offset `start` on."""
        note = commit.takeover
        self.has_left_note = bool(note or (snapshot and snapshot.streams))
        self.has_left_note = self.has_left_note or start < await self._reader.end_offset()
        if note is None:
            if self.has_left_note:
                await self._write(commit, TakeoverNote())
            return set()
        if note.trying and note.trying == note.suspect:
            log.error("The stream %s kills each worker that reads it, so it fails", note.trying)
            note = TakeoverNote(fatal=[*note.fatal, note.trying])
        else:
            note = TakeoverNote(suspect=note.trying or note.suspect, fatal=note.fatal)
        async with self._lock:
            await self._try_each(commit, note, await self._histories(snapshot, start))
            await self._write(commit, TakeoverNote(fatal=note.fatal))
        return set(note.fatal)

    async def _try_each(self, commit: Commit, note: TakeoverNote, histories: dict[str, _History]) -> None:
        # Keep every state and parse the largest stream last, so that it is blamed if memory runs out.
        states = []
        for stream_id, history in sorted(histories.items(), key=lambda item: item[1].size):
            if history.opened is None or stream_id in note.fatal:
                continue
            await self._published.load_for(history.opened)
            if not await self._write(commit, note.model_copy(update={"trying": stream_id})):
                return
            states.append(self._parse(history))

    def _parse(self, history: _History) -> LaneState:
        state = self._published.new_lane()
        if history.state:
            # A stream adds to the lists of its state, and recovery still needs them as they were.
            state.restore_stream(history.state.model_copy(deep=True))
        for entry in history.entries:
            state.apply(loads(entry))
        encode(state.snapshot(0))
        for rows in state.out.events.values():
            rows.clear()
        return state

    async def _histories(self, snapshot: Snapshot | None, start: int) -> dict[str, _History]:
        histories: defaultdict[str, _History] = defaultdict(_History)
        for state in snapshot.streams if snapshot else ():
            histories[state.opened.id] = _History(state, state.opened)
        self._reader.seek(start)
        searched = 0
        async for messages in self._reader.until():
            for message in messages:
                searched += len(message.value)
                if message.offset >= (snapshot.next_offset if snapshot else 0):
                    _sort_by_stream(message.value, histories)
            if searched > MAX_SEARCHED_BYTES:
                break
        return histories

    async def _write(self, commit: Commit, note: TakeoverNote) -> bool:
        return await self._faust.commit(commit.offset, commit._replace(takeover=note).metadata())


def _sort_by_stream(frame: bytes, histories: defaultdict[str, _History]) -> None:
    """Add a frame's entries to the histories. Skip bad ones, which the lane sends to the dead letters."""
    entries: list[Any] = []
    with contextlib.suppress(BadRecord):
        entries = decode_frame(frame, "entries")
    for entry in entries:
        with contextlib.suppress(BadRecord, LookupError, TypeError):
            if entry["type"] == "step":
                for row in entry["rows"]:
                    histories[str(row[0])].entries.append(encode(entry | {"rows": [row]}))
                continue
            history = histories[str(entry["id"])]
            history.entries.append(encode(entry))
            if entry["type"] == "opened" and not entry.get("failure"):
                history.opened = history.opened or validate(Opened, entry)
