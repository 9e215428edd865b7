"""Keeps Faust's consumer at the offset that a lane wants next.

One agent serves all of a worker's lanes, so it never waits for a lane. A lane that is not ready for a record
skips it, and Faust must then seek back. Faust also rewinds at every rebalance, and stops for good at a
damaged batch.
"""

import asyncio
import contextlib
from typing import Protocol

from tailrace_pipeline.faust.app import FaustLane
from tailrace_runtime.kafka.chunks import RawRecord
from tailrace_runtime.kafka.reader import Reader

STALL_S = 0.5


class Consumer(Protocol):
    """The lane whose records Faust fetches."""

    @property
    def wanted(self) -> int | None:
        """Return the offset that the lane needs next, or None while it accepts no records."""

    def process(self, record: RawRecord) -> bool:
        """Take a record, and return whether it completed a frame."""

    async def skip_to(self, offset: int, *, expired: bool) -> None:
        """Skip offsets that hold no record. `expired` means that their records were trimmed, or expired."""


class Seeker:
    def __init__(self, consumer: Consumer, faust: FaustLane, reader: Reader) -> None:
        self._consumer, self.faust, self._reader = consumer, faust, reader
        self._needs_seek = asyncio.Event()

    def is_next(self, record: RawRecord) -> bool:
        wanted = self._consumer.wanted
        if wanted is None or record.offset > wanted:
            self._needs_seek.set()
        return record.offset == wanted

    def request_seek(self) -> None:
        self._needs_seek.set()

    def has_shrunk_below(self, offset: int) -> bool:
        """Return whether the lane ends before `offset`. Faust silently moves on from a lost offset."""
        return 0 < self.faust.end < offset

    async def watch(self, *, is_paused: bool) -> bool:
        """Wait a moment, and return whether Faust has gone past the wanted record or is stuck before it.

        `is_paused` means that the agent takes no records, so a stall is not Faust's fault.
        """
        wanted = self._consumer.wanted
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(STALL_S):
                await self._needs_seek.wait()
        is_stalled = wanted is not None and wanted == self._consumer.wanted and wanted < self.faust.end
        return (is_stalled and not is_paused) or self._needs_seek.is_set()

    async def seek(self) -> None:
        self._needs_seek.clear()
        await self._skip_gaps_and_damage()
        if (wanted := self._consumer.wanted) is not None:
            await self.faust.seek(wanted)

    async def _skip_gaps_and_damage(self) -> None:
        """Read past what would block Faust for good: offsets without a record, and damaged batches."""
        reader, consumer = self._reader, self._consumer
        while (wanted := consumer.wanted) is not None:
            reader.seek(wanted)
            if wanted >= await reader.end_offset():
                return
            records = await reader.fetch_records()
            first = records[0].offset if records else reader.offset
            expired = first > wanted and wanted < await reader.start_offset()
            if consumer.wanted != wanted:
                return
            if first > wanted:
                await consumer.skip_to(first, expired=expired)
            if not reader.met_damage:
                return
            # Faust loses the intact records that it fetches together with a damaged one.
            for record in records:
                consumer.process(record)
