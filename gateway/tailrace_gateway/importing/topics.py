"""Imports the topics `results`, `deletions`, `queue` and `model-names` into the database."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from sqlalchemy import Connection, bindparam, select, update

from tailrace_gateway.api.responses.items import is_lasting, with_ids
from tailrace_gateway.dispatch.names import add_served_models
from tailrace_gateway.dispatch.submissions import save_progress
from tailrace_gateway.importing.chains import link_turns
from tailrace_gateway.importing.records import OldClaim, OldEntry, OldProgress, OldResult, OldStart
from tailrace_gateway.storage.stream_store import NewStream, delete_streams, insert_streams, stream_row
from tailrace_gateway.storage.work import add_work, lane_of, submissions_lane
from tailrace_gateway.types import NewTurn
from tailrace_runtime.database.connection import Connections
from tailrace_runtime.database.digests import users_in
from tailrace_runtime.database.identity import update_installation
from tailrace_runtime.database.statements import insert_new, pages
from tailrace_runtime.database.tables import claims, installation, streams
from tailrace_runtime.encoding.records import BadRecord, decode, encode, validate
from tailrace_runtime.encoding.runs import encode_runs, runs_of
from tailrace_runtime.errors import UserError
from tailrace_runtime.kafka.chunks import WholeRecord
from tailrace_runtime.kafka.clients import TRANSIENT
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.creation import change_settings
from tailrace_runtime.kafka.outbox import Refused
from tailrace_runtime.kafka.reader import Reader
from tailrace_runtime.kafka.registry import Registry
from tailrace_runtime.kafka.topics import RetiredTopic, Topic
from tailrace_runtime.kafka.trimming import trim
from tailrace_schemas.records.cluster import DATABASE_KEY, OwnDatabase
from tailrace_schemas.records.ids import stream_address

log = logging.getLogger("tailrace.gateway")
_IS_UNFINISHED = (streams.c.id == bindparam("stream_id"), streams.c.ended_ms.is_(None))


class _AlreadyImported(Exception):
    """Another process has finished first. The database is in use, so old rows must not come back."""


async def import_topics(cluster: Cluster, connections: Connections) -> None:
    await _find_topics(cluster)
    log.info("Importing what an earlier release stored in Kafka")

    async def write(work: Callable[[Connection], Any]) -> Any:
        def unless_imported(connection: Connection) -> Any:
            if connection.scalar(select(installation.c.imported_from).with_for_update()) == cluster.name:
                raise _AlreadyImported
            return work(connection)

        return await connections.run(unless_imported, writes=True)

    with contextlib.suppress(_AlreadyImported):
        async for records in _read(cluster, RetiredTopic.RESULTS):
            results = _Results()
            await asyncio.to_thread(_take_each, records, results.take)
            await write(results.save)
        async for records in _read(cluster, RetiredTopic.DELETIONS):
            await write(partial(delete_streams, ids=list(filter(stream_address, _keys(records)))))
        position: Any = (0, "")
        while position := await write(partial(link_turns, after=position)):
            pass
        async for records in _read(cluster, RetiredTopic.MODEL_NAMES):
            await write(partial(add_served_models, names=_keys(records)))
        queue = _Queue()
        async for records in _read(cluster, RetiredTopic.QUEUE):
            _take_each(records, queue.take)
        for entries in pages(entry for entry in queue.entries.values() if not entry.erased):
            await write(partial(add_work, entries=entries))
        await write(queue.save_progress)
        await write(partial(update_installation, imported_from=cluster.name))
        log.info("The import is complete")


async def empty_results(cluster: Cluster, registry: Registry) -> None:
    """Remove the text that `results` still has. Call this only once the import has been committed."""
    topic = RetiredTopic.RESULTS
    try:
        if (own := registry.get(DATABASE_KEY, OwnDatabase)) and not own.has_imported:
            await registry.replace(DATABASE_KEY, own.model_copy(update={"has_imported": True}))
        await _find_topics(cluster)
        for reader in (Reader(cluster, topic, lane) for lane in range(cluster.partitions(topic))):
            if await reader.start_offset() < await reader.end_offset():
                await trim(cluster, topic, reader.lane, reader.end)
        if topic in cluster.retired:
            # Only the retention makes a broker remove a lane's last segment.
            await change_settings(cluster, cluster.names[topic], {"retention.ms": "1000"})
    except (UserError, Refused, *TRANSIENT) as error:
        name = cluster.names.get(topic, topic)
        log.warning("%s has been imported, but may still hold text. Delete that topic. (%s)", name, error)


async def _find_topics(cluster: Cluster) -> None:
    for topic in cluster.retired:
        cluster.add_topic(topic)
    await cluster.discover()


async def _read(cluster: Cluster, topic: RetiredTopic) -> AsyncIterator[list[WholeRecord]]:
    for lane in range(cluster.partitions(topic)):
        async for records in Reader(cluster, topic, lane).until():
            yield records


def _keys(records: list[WholeRecord]) -> list[str]:
    return [record.key.decode(errors="replace") for record in records if record.value]


def _take_each(records: list[WholeRecord], take: Callable[[str, WholeRecord], None]) -> None:
    for record in records:
        key = record.key.decode(errors="replace")
        try:
            take(key, record)
        except (BadRecord, LookupError, TypeError, ValueError) as error:
            log.warning("Not importing the unreadable record %r: %s", key[:100], error)


@dataclass
class _Results:
    """Some consecutive records of `results`. Of each key, the first counts."""

    new: list[NewStream] = field(default_factory=list)
    begun: list[dict[str, Any]] = field(default_factory=list)
    ended: list[dict[str, Any]] = field(default_factory=list)
    deleted: list[str] = field(default_factory=list)

    def take(self, key: str, record: WholeRecord) -> None:
        stream_id, _, part = key.partition("/")
        if not stream_address(stream_id):
            raise BadRecord("its key has no stream id")
        if part == "start":
            self.new.append(_new_stream(stream_id, validate(OldStart, decode(record.value))))
        elif part == "begun":
            self.begun.append({"stream_id": stream_id})
        elif part == "result":
            runs = encode_runs(runs_of(validate(OldResult, decode(record.value)).events))
            self.ended.append({"stream_id": stream_id, "runs": runs, "t": record.timestamp})
        elif part == "deleted":
            self.deleted.append(stream_id)

    def save(self, connection: Connection) -> None:
        insert_streams(connection, self.new)
        unfinished = update(streams).where(*_IS_UNFINISHED)
        if self.begun:
            connection.execute(unfinished.values(has_begun=True), self.begun)
        if self.ended:
            ending = unfinished.values(result=bindparam("runs"), ended_ms=bindparam("t"))
            connection.execute(ending, self.ended)
        delete_streams(connection, self.deleted)


def _new_stream(stream_id: str, start: OldStart) -> NewStream:
    start.head.id, start.has_turn = stream_id, "input" in start.context
    # A response echoes its user. For other streams, only `metrics` knows.
    users = users_in(start.head.view.get("echo")) if start.head.api == "responses" else None
    row = stream_row(start, encode(start), users)
    if not start.has_turn:
        return NewStream(row)
    items = with_ids(start.context["input"], stream_id, set())
    return NewStream(row, NewTurn(encode(items), any(map(is_lasting, items))))


class _Queue:
    """The `queue` topic. Of each key, the last record counts, and an empty one removes it."""

    def __init__(self) -> None:
        self.entries: dict[str, OldEntry] = {}
        self._claims: dict[str, OldClaim] = {}
        self._progress: dict[str, OldProgress] = {}

    def take(self, key: str, record: WholeRecord) -> None:
        kind, _, name = key.partition("/")
        tables: dict[str, Any] = {"order": self.entries, "claim": self._claims, "progress": self._progress}
        held = tables.get(kind, {})
        if not record.value:
            held.pop(name, None)
        elif kind == "order":
            held[name] = validate(OldEntry, decode(record.value))
        elif kind == "claim":
            held[name] = validate(OldClaim, decode(record.value))
        elif kind == "progress":
            new = validate(OldProgress, decode(record.value))
            held[name] = max(new, held.get(name, new), key=lambda one: one.number)

    def save_progress(self, connection: Connection) -> None:
        """A batch's progress waits in the database until the file store is imported too."""
        for source, saved in self._progress.items():
            if self._lane(source) is not None:
                save_progress(connection, source, saved)
        for name, claim in self._claims.items():
            request, _, stream_id = name.rpartition("/")
            source = request.partition("/")[0]
            if source in self.entries and self.entries[source].erased:
                delete_streams(connection, [stream_id])
            elif (lane := self._lane(source)) is not None:
                row = {"request": request, "stream_id": stream_id, "lane": lane}
                insert_new(connection, claims, [row | {"opens_by_ms": claim.opens_by}])

    def _lane(self, source: str) -> int | None:
        """Return a source's lane, or None if its work has ended."""
        if entry := self.entries.get(source):
            return None if entry.erased else lane_of(entry)
        topic, _, partition = source.rpartition(":")
        return submissions_lane(topic, int(partition)) if topic.startswith(Topic.SUBMISSIONS) else None
