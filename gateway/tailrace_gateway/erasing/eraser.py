"""Deletes the targets from the database and the file store, and stops those that still run.

Every step can be repeated, so a second run finishes what an interrupted one began.
"""

import asyncio
import math
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, Select, Table, func, select, true

from tailrace_gateway.erasing.lines import LineEraser
from tailrace_gateway.erasing.log_search import Mentions, find_mirrors, find_streams
from tailrace_gateway.erasing.targets import Targets
from tailrace_gateway.storage.batches import delete_batch, read_batch
from tailrace_gateway.storage.conversations import delete_conversations
from tailrace_gateway.storage.file_store import FileStore
from tailrace_gateway.storage.files import FILE_PREFIX, delete_files
from tailrace_gateway.storage.stream_store import delete_streams, deleted_among, starts_of
from tailrace_gateway.storage.work import cancel_response
from tailrace_gateway.streams.queue import never_run_entry
from tailrace_gateway.teams.requests import forget_users, teams_among
from tailrace_gateway.teams.totals import END_OF_TIME_MS
from tailrace_runtime.clock import now_ms
from tailrace_runtime.database.queries import ids_among, rows_among
from tailrace_runtime.database.statements import pages
from tailrace_runtime.database.tables import batches, conversations, deleted_streams, files, streams, usage
from tailrace_runtime.encoding.records import encode
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.scanning import with_kafka_timeout
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.kafka.writer import Writer
from tailrace_schemas.records.clean import cancellation
from tailrace_schemas.records.ids import stream_address
from tailrace_schemas.records.results import Start
from tailrace_schemas.records.tokens import Abandoned, Cancelled, StreamEntry

REASON = "erased"


@dataclass
class Erased:
    # Each stream's id, with its batch's if it has one.
    streams: dict[str, str | None] = field(default_factory=dict)
    # These streams had been deleted before.
    earlier: set[str] = field(default_factory=set)
    # These files and batches are deleted whole, and these have lost lines.
    files: set[str] = field(default_factory=set)
    batches: set[str] = field(default_factory=set)
    changed: set[str] = field(default_factory=set)
    conversations: set[str] = field(default_factory=set)
    # These input files of deleted batches stay, and these named ids were found nowhere.
    inputs_left: set[str] = field(default_factory=set)
    unknown: set[str] = field(default_factory=set)


class Eraser:
    def __init__(
        self, cluster: Cluster, writer: Writer, store: FileStore, targets: Targets, *, is_dry: bool
    ) -> None:
        self._cluster, self._writer, self._store, self._database = cluster, writer, store, store.database
        self._targets, self._is_dry = targets, is_dry
        self.erased = Erased()
        # A dispatcher or a run had claimed these streams, and may not have started them yet.
        self._claimed: set[str] = set()

    async def run(self) -> Mentions:
        """Erase, and return where the log has the erased streams."""
        database, targets, erased = self._database, self._targets, self.erased
        if targets.is_by_owner or targets.batches:
            since_ms = await database.read(_oldest_without_users)
            erased.streams |= await find_streams(self._cluster, targets, since_ms)
        elif any(stream_id.startswith("resp_") for stream_id in targets.streams):
            # A response may have turns, which are streams of their own.
            erased.streams |= await find_streams(self._cluster, targets, math.inf)
        await database.read(self._find_rows)
        if self._store.is_set_up and (targets.users or any(erased.streams.values())):
            await self._erase_lines()
        # A dispatcher may have started more streams meanwhile.
        await database.read(self._find_rows)
        erased.streams |= dict.fromkeys(self._claimed - erased.streams.keys())
        mirrors = await find_mirrors(self._cluster, targets, erased.streams.keys() | targets.streams)
        erased.streams |= dict.fromkeys(mirrors)
        ids = erased.streams.keys() | targets.streams
        erased.earlier = await database.read(deleted_among, ids)
        unfinished = await database.read(starts_of, ids, streams.c.ended_ms.is_(None))
        if not self._is_dry:
            await self._delete(ids, unfinished)
        mentions = Mentions(self._cluster, ids | self._claimed)
        await mentions.read()
        found = mentions.seen | erased.earlier | self._claimed
        erased.streams |= dict.fromkeys(found - erased.streams.keys())
        named = {*targets.streams, *targets.files, *targets.batches}
        erased.unknown = named - {*erased.streams, *erased.files, *erased.batches}
        if not self._is_dry:
            running = (mentions.seen | unfinished.keys() | self._claimed) - mentions.ended
            await self._stop(running, mentions.seen, unfinished)
            await self._forget_users(ids)
            await self._remove_traces()
        return mentions

    def _find_rows(self, connection: Connection) -> None:
        targets, erased = self._targets, self.erased
        erased.files |= self._whole(connection, files, targets.files)
        erased.batches |= self._whole(connection, batches, targets.batches)
        for row in filter(None, (read_batch(connection, batch_id) for batch_id in erased.batches)):
            erased.files |= ids_among(connection, files, row.result_file_ids)
            erased.inputs_left |= ids_among(connection, files, [row.batch.input_file_id or ""])
        erased.inputs_left -= erased.files | erased.changed
        stored: Select[Any] = select(streams.c.id, streams.c.batch_id)
        for column, wanted in ((streams.c.id, targets.streams), (streams.c.batch_id, erased.batches)):
            erased.streams |= {row.id: row.batch_id for row in rows_among(connection, stored, column, wanted)}
        if not targets.is_by_owner:
            return
        erased.conversations.update(
            row.id for row in self._owned(connection, conversations, select(conversations.c.id))
        )
        for deleted in self._owned(connection, deleted_streams, select(deleted_streams.c.id)):
            erased.streams.setdefault(deleted.id, None)
        erased.streams.update((row.id, row.batch_id) for row in self._owned(connection, streams, stored))

    def _owned(self, connection: Connection, table: Table, query: Select[Any]) -> list[Row[Any]]:
        """Return the rows of the named keys and users."""
        targets = self._targets
        query = query.where(targets.has_owner(table), targets.has_user(table) if targets.users else true())
        return [row for row in connection.execute(query) if targets.is_old_enough(row.id)]

    def _whole(self, connection: Connection, table: Table, named: frozenset[str]) -> set[str]:
        """Return the files or batches that go whole: those that are named, and all those of a named key."""
        targets, found = self._targets, ids_among(connection, table, named)
        if targets.owners and not targets.users:
            found.update(row.id for row in self._owned(connection, table, select(table.c.id)))
        return found

    async def _erase_lines(self) -> None:
        erased = self.erased
        shared = {one: batch_id for one, batch_id in erased.streams.items() if batch_id not in erased.batches}
        lines = LineEraser(self._store, self._targets, shared, is_dry=self._is_dry)
        await lines.run()
        erased.changed, self._claimed = lines.changed - lines.emptied, lines.claimed
        for item_id in lines.emptied:
            (erased.files if item_id.startswith(FILE_PREFIX) else erased.batches).add(item_id)

    async def _delete(self, ids: set[str], unfinished: dict[str, Start]) -> None:
        """Delete before cancelling, or a dispatcher would start a cancelled line again."""
        database = self._database
        for page in pages(self.erased.conversations):
            await database.write(delete_conversations, page)
        for page in pages(ids):
            self._claimed.update(await database.write(delete_streams, page))
        for start in unfinished.values():
            if start.queued is not None:
                await database.write(cancel_response, start)
        for batch_id in self.erased.batches:
            self._claimed.update(await delete_batch(database, batch_id))
        for page in pages(self.erased.files):
            await database.write(delete_files, files.c.id.in_(page))

    async def _stop(self, ids: set[str], opened: set[str], unfinished: dict[str, Start]) -> None:
        for stream_id in ids:
            entries: list[StreamEntry] = [Cancelled(t=now_ms(), id=stream_id, reason=REASON)]
            if (start := unfinished.get(stream_id)) and start.queued is not None and stream_id not in opened:
                entries.insert(0, never_run_entry(start, cancellation(REASON)))
            elif stream_id in self._claimed:
                entries.insert(0, Abandoned(t=now_ms(), id=stream_id))
            address = stream_address(stream_id)
            if address and address.tokens_lane < self._cluster.partitions(Topic.TOKENS):
                frame = encode([one.model_dump() for one in entries])
                self._writer.add_to_frame(Topic.TOKENS, address.tokens_lane, frame)
        await with_kafka_timeout(self._cluster, self._writer.flush())

    async def _forget_users(self, ids: set[str]) -> None:
        targets = self._targets
        selections: list[ColumnElement[bool]] = [usage.c.id.in_(page) for page in pages(ids)]
        if targets.is_by_owner:
            owned = usage.c.started_ms <= int(min(targets.before_ms, END_OF_TIME_MS))
            if targets.users:
                owned &= usage.c.user_digest.in_(targets.users)
            if targets.owners:
                owned &= usage.c.team.in_(await self._database.read(teams_among, targets.owners))
            selections.append(owned)
        for which in selections:
            while await self._database.write(forget_users, which):
                pass

    async def _remove_traces(self) -> None:
        if self._store.is_set_up:
            await self._store.collect_garbage()
        while not await self._database.connections.flush_deletions():
            await asyncio.sleep(0.1)


def _oldest_without_users(connection: Connection) -> float:
    """Return the time of the oldest imported stream whose user only `metrics` knows."""
    oldest = select(func.min(streams.c.created_ms)).where(streams.c.users.is_(None))
    return connection.scalar(oldest) or math.inf
