"""Removes what has expired, and the last traces of what was deleted."""

import asyncio
import contextlib
from functools import partial

from sqlalchemy import Connection, delete, select

from tailrace_gateway.errors import ApiError
from tailrace_gateway.storage.batches import delete_batch
from tailrace_gateway.storage.conversations import expire_conversations
from tailrace_gateway.storage.file_store import FileStore
from tailrace_gateway.storage.files import LONGEST_LIFE_S, delete_files
from tailrace_gateway.storage.idempotency import expire_keys
from tailrace_gateway.storage.stream_store import TEMPORARY_MS, delete_streams, expire_streams
from tailrace_gateway.teams.requests import expire_usage
from tailrace_runtime.clock import now_ms, now_s
from tailrace_runtime.database.connection import DatabaseFailed
from tailrace_runtime.database.queries import all_values
from tailrace_runtime.database.statements import PAGE_ROWS
from tailrace_runtime.database.tables import batches, deleted_streams, files, streams
from tailrace_runtime.kafka.topics import HOUR_MS
from tailrace_runtime.membership.heartbeats import Presence

INTERVAL_S = 10
# A short retention does not remove a stream that may still be waiting or running.
LONGEST_STREAM_MS = 168 * HOUR_MS


class Sweeper:
    def __init__(
        self, store: FileStore, presence: Presence, backstop_ms: float, usage_retention_ms: float
    ) -> None:
        self._store, self._database, self._presence = store, store.database, presence
        self._backstop_ms, self._usage_retention_ms = backstop_ms, usage_retention_ms

    async def run(self) -> None:
        presence = self._presence
        while True:
            await asyncio.sleep(INTERVAL_S)
            if presence.heartbeat_problem() or not presence.roster.is_complete:
                continue
            # The failure has been logged, and the next sweep tries again.
            with contextlib.suppress(ApiError, DatabaseFailed):
                if presence.is_leader:
                    await self._expire()
                    await self._database.connections.flush_deletions()
                if self._store.is_set_up:
                    await self._store.collect_garbage()

    async def _expire(self) -> None:
        database, now = self._database, now_ms()
        # One gateway with a mistaken option must not remove what the others still serve.
        retention_ms = max(beat.store_retention_ms or 0 for beat in self._presence.roster.alive("gateway"))
        created, ended = streams.c.created_ms, streams.c.ended_ms
        may_run = ended.is_(None) & (created > int(now - max(LONGEST_STREAM_MS, self._backstop_ms)))
        is_old = (created < int(now - retention_ms)) & ~may_run
        is_over = streams.c.is_temporary & (ended < int(now - TEMPORARY_MS))
        for expire_some in (
            expire_keys,
            partial(expire_usage, retention_ms=self._usage_retention_ms),
            partial(expire_conversations, changed_before_ms=int(now - retention_ms)),
            partial(expire_streams, which=is_old, most=PAGE_ROWS),
            partial(expire_streams, which=is_over, most=PAGE_ROWS),
        ):
            while await database.write(expire_some) == PAGE_ROWS:
                pass
        remembered_ms = max(retention_ms, self._backstop_ms, LONGEST_LIFE_S * 1000)
        for batch_id in await database.write(_expire_others, int(now - remembered_ms)):
            await delete_batch(database, batch_id, with_output=False)


def _expire_others(connection: Connection, deleted_before_ms: int) -> list[str]:
    """Remove expired files and old notes of deletions, and return the ids of expired batches."""
    expired_files = select(files.c.id).where(files.c.expires_at <= now_s()).limit(PAGE_ROWS)
    delete_files(connection, files.c.id.in_(expired_files))
    deleted = deleted_streams.c
    forgotten = select(deleted.id).where(deleted.deleted_ms < deleted_before_ms).limit(10 * PAGE_ROWS)
    connection.execute(delete(deleted_streams).where(deleted.id.in_(forgotten)))
    # A dispatcher may insert a line's row just after its batch was erased.
    lately = select(deleted.id).where(deleted.deleted_ms > int(now_ms() - HOUR_MS))
    delete_streams(connection, all_values(connection, select(streams.c.id).where(streams.c.id.in_(lately))))
    expired_batches = select(batches.c.id).where(batches.c.expires_at <= now_s())
    return all_values(connection, expired_batches.limit(PAGE_ROWS))
