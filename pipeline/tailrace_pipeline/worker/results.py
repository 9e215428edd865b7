"""Commits stored streams' results to the database, in order. They wait in memory while it is down."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, update

from tailrace_runtime.clock import now_ms
from tailrace_runtime.database.connection import DatabaseFailed
from tailrace_runtime.database.database import Database
from tailrace_runtime.database.statements import PAGE_ROWS
from tailrace_runtime.database.tables import streams
from tailrace_runtime.encoding.runs import encode_runs
from tailrace_runtime.events import error_event
from tailrace_schemas.records.tokens import Failure

log = logging.getLogger("tailrace.pipeline")
RETRY_INTERVAL_S = 0.1
TRANSACTION_BYTES = 8 << 20
# Both databases refuse a value of a gigabyte, and one result must not hold up all others.
MAX_RESULT_BYTES = 512 << 20
_TOO_LARGE = Failure(code="answer_too_large", message="The answer was too large to be stored.", status=413)
# A deleted stream has no row, and so gets no result. Of repeated results, the first counts.
_UNFINISHED = (streams.c.id == bindparam("stream_id"), streams.c.ended_ms.is_(None))
_SET_BEGUN = update(streams).where(*_UNFINISHED).values(has_begun=True)
_SET_RESULT = update(streams).where(*_UNFINISHED).values(result=bindparam("runs"), ended_ms=bindparam("t"))


class _Change(NamedTuple):
    stream_id: str
    # Without a result, the change only says that the stream has begun.
    result: bytes | None


class ResultWriter:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._waiting: deque[_Change] = deque()
        self._has_news = asyncio.Event()
        self._added = self._committed = 0
        # This is called with a stream's id once its result is committed.
        self.on_committed: Callable[[str], None] = lambda stream_id: None

    @property
    def backlog(self) -> int:
        return self._added - self._committed

    def add(self, stream_id: str, result: bytes | None) -> None:
        if result and len(result) > MAX_RESULT_BYTES:
            log.error("The result of %s is too large to be stored", stream_id)
            result = encode_runs([error_event(_TOO_LARGE, now_ms())])
        self._waiting.append(_Change(stream_id, result))
        self._added += 1
        self._has_news.set()

    async def flush(self) -> None:
        added = self._added
        while self._committed < added:
            await asyncio.sleep(RETRY_INTERVAL_S if self._database.problem else 0.005)

    async def run(self) -> None:
        while True:
            await self._has_news.wait()
            self._has_news.clear()
            while changes := self._next_changes():
                await self._commit(changes)
                self._committed += len(changes)
                for stream_id, result in changes:
                    if result:
                        self.on_committed(stream_id)

    def _next_changes(self) -> list[_Change]:
        changes: list[_Change] = []
        size = 0
        while self._waiting and size < TRANSACTION_BYTES and len(changes) < PAGE_ROWS:
            changes.append(self._waiting.popleft())
            size += len(changes[-1].result or b"")
        return changes

    async def _commit(self, changes: list[_Change]) -> None:
        while True:
            try:
                return await self._database.write(_apply, changes)
            except DatabaseFailed:
                await asyncio.sleep(RETRY_INTERVAL_S)


def _apply(connection: Connection, changes: list[_Change]) -> None:
    t = int(now_ms())
    if begun := [{"stream_id": stream_id} for stream_id, result in changes if not result]:
        connection.execute(_SET_BEGUN, begun)
    if ended := [{"stream_id": stream_id, "runs": result, "t": t} for stream_id, result in changes if result]:
        connection.execute(_SET_RESULT, ended)
