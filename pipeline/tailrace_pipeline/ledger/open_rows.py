"""Keeps a row in `usage` for each open stream, so that an operator can find it."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Iterable

from sqlalchemy import Connection, delete

from tailrace_pipeline.core.stream import Stream
from tailrace_runtime.database.connection import DatabaseFailed
from tailrace_runtime.database.database import Database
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

INTERVAL_S = 0.5
# A running stream's counts are written in every tenth round.
ROUNDS_PER_COUNT = 10
_CHANGING = ("status", *TOKEN_COLUMNS, "expires_ms")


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
    def __init__(self, database: Database, open_streams: Callable[[], Iterable[Stream]]) -> None:
        self._database, self._open_streams = database, open_streams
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
            await self._database.write(_remove, page_of_ids)
            del self.unrecorded[: len(page_of_ids)]


def _remove(connection: Connection, ids: list[str]) -> None:
    for stream_id in sorted(ids):
        connection.execute(delete(usage).where(usage.c.id == stream_id, IS_OPEN))
