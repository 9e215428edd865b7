"""Keeps a row in `usage` for each open stream, so that an operator can find it."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Container, Iterable

from sqlalchemy import ColumnElement, Connection, delete, select

from tailrace_pipeline.core.stream import Stream
from tailrace_runtime.clock import now_ms
from tailrace_runtime.database.connection import DatabaseFailed
from tailrace_runtime.database.database import Database
from tailrace_runtime.database.queries import all_values
from tailrace_runtime.database.statements import pages
from tailrace_runtime.database.tables import usage
from tailrace_runtime.database.usage_rows import (
    EXPIRY_MARGIN_MS,
    IS_OPEN,
    TOKEN_COLUMNS,
    UsageRow,
    usage_row,
    write_rows,
)
from tailrace_schemas.records.ids import stream_address

INTERVAL_S = 0.5
# A running stream's counts are written in every tenth round.
ROUNDS_PER_COUNT = 10
# A younger row is left alone, since its metrics record is probably about to close it.
LEFT_OVER_AFTER_MS = 10_000
_CHANGING = ("status", *TOKEN_COLUMNS, "expires_ms")
# A queued response has a row before it has a stream, so it never counts as left over.
_IS_IDLE = (usage.c.status == "waiting") & (usage.c.held_tokens == 0) & ~usage.c.is_batch


def open_row(stream: Stream) -> UsageRow:
    opened, counts = stream.opened, stream.usage()
    return usage_row(
        id=stream.id,
        team=opened.key_name,
        status="waiting" if stream.is_waiting else "running",
        started_ms=int(opened.t),
        is_batch=opened.queued,
        expires_ms=int(min(opened.deadline + EXPIRY_MARGIN_MS, 1 << 62)),
        **{
            name: getattr(opened, name)
            for name in ("model", "api", "key_id", "user", "batch_id", "x_request_id")
        },
        **{name: counts[name] for name in TOKEN_COLUMNS},
    )


class OpenRows:
    def __init__(
        self, database: Database, open_streams: Callable[[], Iterable[Stream]], lanes: Container[int]
    ) -> None:
        self._database, self._open_streams, self._lanes = database, open_streams, lanes
        # Each stream that has a row, with whether the row says that it waits.
        self._written: dict[str, bool] = {}
        # No metrics record will close these streams' rows.
        self.unrecorded: list[str] = []

    async def run(self) -> None:
        for number in itertools.count():
            await asyncio.sleep(INTERVAL_S)
            if not self._database.problem:
                with contextlib.suppress(DatabaseFailed):
                    await self._write(with_counts=number % ROUNDS_PER_COUNT == 0)
                    if number % ROUNDS_PER_COUNT == 0:
                        await self._remove_left_overs()

    async def _write(self, *, with_counts: bool) -> None:
        streams = [one for one in self._open_streams() if not (one.opened.replayed or one.opened.mirror_of)]
        now = {stream.id: stream.is_waiting for stream in streams}
        due = (
            one
            for one in streams
            if self._written.get(one.id) != now[one.id] or (with_counts and not now[one.id])
        )
        for page in pages(due):
            await self._database.write(write_rows, [open_row(one) for one in page if not one.over], _CHANGING)
        self._written = now
        while page_of_ids := next(pages(self.unrecorded), None):
            await self._database.write(_remove, page_of_ids, IS_OPEN)
            del self.unrecorded[: len(page_of_ids)]

    async def _remove_left_overs(self) -> None:
        """Remove the rows of refused streams that a dead worker has left, or a thawed one has written late.

        If such a stream turns out to be open after all, the next round writes its row again.
        """
        idle = select(usage.c.id).where(_IS_IDLE, usage.c.started_ms < int(now_ms() - LEFT_OVER_AFTER_MS))
        left_over = [
            stream_id
            for stream_id in await self._database.read(all_values, idle)
            if stream_id not in self._written
            and (address := stream_address(stream_id))
            and address.tokens_lane in self._lanes
        ]
        for page in pages(left_over):
            await self._database.write(_remove, page, _IS_IDLE)


def _remove(connection: Connection, ids: list[str], condition: ColumnElement[bool]) -> None:
    for stream_id in sorted(ids):
        connection.execute(delete(usage).where(usage.c.id == stream_id, condition))
