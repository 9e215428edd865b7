"""The queue's entries. They are spread over lanes, each of which one dispatcher holds at a time."""

from collections import defaultdict
from collections.abc import Iterable
from zlib import crc32

from sqlalchemy import Connection, select, update

from tailrace_runtime.database.statements import insert_new
from tailrace_runtime.database.tables import leases, work
from tailrace_runtime.encoding.records import decode, encode, validate
from tailrace_schemas.records.queue import QueueEntry
from tailrace_schemas.records.results import Start

# Batches have lanes of their own, which go only to dispatchers that have the file store.
GENERAL_LANES, BATCH_LANES = range(8), range(8, 16)


def batch_lane(batch_id: str) -> int:
    return BATCH_LANES[crc32(batch_id.encode()) % len(BATCH_LANES)]


def response_lane(key_name: str | None, model: str) -> int:
    """A key's responses for one model share a lane, and so start in order."""
    return crc32(f"{key_name} {model}".encode()) % len(GENERAL_LANES)


def submissions_lane(topic: str, partition: int) -> int:
    return (crc32(topic.encode()) + partition) % len(GENERAL_LANES)


def lane_of(entry: QueueEntry) -> int:
    return batch_lane(entry.id) if entry.kind == "batch" else response_lane(entry.key_name, entry.model)


def add_work(connection: Connection, entries: Iterable[QueueEntry]) -> None:
    by_lane: defaultdict[int, list[QueueEntry]] = defaultdict(list)
    for entry in entries:
        by_lane[lane_of(entry)].append(entry)
    for lane, added in sorted(by_lane.items()):
        rows = [
            {
                "id": entry.id,
                "lane": lane,
                "version": version,
                "is_cancelled": entry.cancelled,
                "entry": encode(entry),
            }
            for version, entry in zip(_new_versions(connection, lane, len(added)), added, strict=True)
        ]
        insert_new(connection, work, rows)


def cancel_work(connection: Connection, lane: int, work_id: str) -> None:
    (version,) = _new_versions(connection, lane, 1)
    connection.execute(update(work).where(work.c.id == work_id).values(is_cancelled=True, version=version))


def cancel_response(connection: Connection, start: Start) -> None:
    cancel_work(connection, response_lane(start.key_name, start.head.model), start.head.id)


def end_lease(connection: Connection, lane: int) -> int:
    """Shut the lane's holder out, and return the new epoch. The holder then takes the lane anew."""
    statement = update(leases).where(leases.c.lane == lane).values(epoch=leases.c.epoch + 1)
    return int(connection.execute(statement.returning(leases.c.epoch)).scalar_one())


def _new_versions(connection: Connection, lane: int, count: int) -> range:
    """Number the next changes. The lane's row stays locked, so they are committed in that order."""
    statement = update(leases).where(leases.c.lane == lane).values(version=leases.c.version + count)
    last = connection.execute(statement.returning(leases.c.version)).scalar_one()
    return range(last - count + 1, last + 1)


def team_of_work(connection: Connection, work_id: str) -> str | None:
    entry = connection.scalar(select(work.c.entry).where(work.c.id == work_id))
    return validate(QueueEntry, decode(entry)).key_name if entry else None
