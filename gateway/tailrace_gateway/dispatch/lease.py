"""A dispatcher's hold on one lane of the queue: the lane's entries, and the streams claimed for them.

A dispatcher that was replaced may not know it yet. So taking a lane raises its epoch, and every write checks
the epoch in the same transaction. A successor therefore reads everything that its predecessor acted on.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import Any, ParamSpec, TypeVar

from sqlalchemy import Connection, bindparam, delete, select

from tailrace_gateway.retries import retry_forever
from tailrace_gateway.storage.work import end_lease
from tailrace_runtime.database.connection import Work
from tailrace_runtime.database.database import Database
from tailrace_runtime.database.statements import GroupCommit, insert_new, pages
from tailrace_runtime.database.tables import claims, leases, work
from tailrace_runtime.encoding.records import decode, validate
from tailrace_schemas.records.queue import QueueEntry

T = TypeVar("T")
P = ParamSpec("P")
ENTRIES_AT_ONCE = 2000
_READ_EPOCH = select(leases.c.epoch).where(leases.c.lane == bindparam("lane")).with_for_update(read=True)


class _Replaced(Exception):
    pass


class Lease:
    def __init__(self, database: Database, lane: int) -> None:
        self._database, self.lane = database, lane
        self._epoch: int | None = None
        self._version = 0
        self._has_news, self.lost = asyncio.Event(), asyncio.Event()
        self._claiming = GroupCommit[dict[str, Any], None](lambda rows: self.write(_add_claims, rows))
        self._closing = GroupCommit[str, None](lambda ids: self.write(_close_entries, ids))
        self.entries: dict[str, QueueEntry] = {}
        # By request name and stream id, the time after which the stream can never open.
        # A request's name is its entry's id, or else its source's name, a slash and its number.
        self.claims: dict[str, dict[str, float]] = {}

    async def take(self) -> None:
        def take(connection: Connection) -> tuple[int, list[Any]]:
            epoch = end_lease(connection, self.lane)
            return epoch, list(connection.execute(select(claims).where(claims.c.lane == self.lane)))

        self._epoch, rows = await retry_forever(self._database.write, take)
        for row in rows:
            self.claims.setdefault(row.request, {})[row.stream_id] = row.opens_by_ms

    def release(self) -> None:
        self._claiming.cancel()
        self._closing.cancel()

    def notice(self, epoch: int, version: int) -> None:
        """Take note of the lane's row as it is now."""
        if self._epoch is not None and epoch > self._epoch:
            self.lost.set()
        if version > self._version:
            self._has_news.set()

    async def changed_entries(self) -> AsyncIterator[QueueEntry]:
        """Yield every entry of the lane, and then each that is added or cancelled."""
        while True:
            self._has_news.clear()
            newest, rows = await retry_forever(self._database.read, self._read_entries)
            for row in rows:
                entry = validate(QueueEntry, decode(row.entry))
                entry.cancelled = row.is_cancelled
                yield entry
            if len(rows) == ENTRIES_AT_ONCE:
                self._version = rows[-1].version
            else:
                self._version = max([newest, *(row.version for row in rows)])
                await self._has_news.wait()

    async def write(self, change: Work[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Commit a change, which must be safe to repeat. A replaced dispatcher waits here to be cancelled."""

        def fenced(connection: Connection) -> T:
            if connection.scalar(_READ_EPOCH, {"lane": self.lane}) != self._epoch:
                raise _Replaced
            return change(connection, *args, **kwargs)

        try:
            return await retry_forever(self._database.write, fenced)
        except _Replaced:
            self.lost.set()
            never: asyncio.Future[T] = asyncio.get_running_loop().create_future()
            return await never

    def claimed(self, source: str) -> dict[int, str]:
        """Return the names of a source's requests that have claims, by request number."""
        return {int(name.split("/")[1]): name for name in self.claims if name.startswith(f"{source}/")}

    async def claim(self, request: str, stream_id: str, opens_by_ms: float) -> None:
        self.claims.setdefault(request, {})[stream_id] = opens_by_ms
        row = {"request": request, "stream_id": stream_id, "lane": self.lane, "opens_by_ms": opens_by_ms}
        await self._claiming.add(row)

    async def finish(self, requests: list[str], save: Work[[], None]) -> None:
        """Save the requests' results, and drop their claims in the same transaction."""

        def finish(connection: Connection) -> None:
            save(connection)
            _drop_claims(connection, requests)

        await self.write(finish)
        for request in requests:
            self.claims.pop(request, None)

    async def close_entry(self, entry_id: str) -> None:
        await self._closing.add(entry_id)
        self.entries.pop(entry_id, None)
        self.claims.pop(entry_id, None)

    def _read_entries(self, connection: Connection) -> tuple[int, list[Any]]:
        newest = connection.execute(select(leases.c.version).where(leases.c.lane == self.lane)).scalar_one()
        changed = select(work).where(work.c.lane == self.lane, work.c.version > self._version)
        return newest, list(connection.execute(changed.order_by(work.c.version).limit(ENTRIES_AT_ONCE)))


def _add_claims(connection: Connection, rows: list[dict[str, Any]]) -> None:
    # A background response claims its own id, and may do so again with a later time.
    _drop_claims(connection, [row["request"] for row in rows if row["request"] == row["stream_id"]])
    insert_new(connection, claims, rows[::-1])


def _drop_claims(connection: Connection, requests: Iterable[str]) -> None:
    for page in pages(requests):
        connection.execute(delete(claims).where(claims.c.request.in_(page)))


def _close_entries(connection: Connection, ids: list[str]) -> None:
    for page in pages(ids):
        connection.execute(delete(work).where(work.c.id.in_(page)))
    _drop_claims(connection, ids)
