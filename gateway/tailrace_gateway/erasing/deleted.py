"""Lets a CLI command look up which streams have been deleted."""

import sqlite3

from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.reader import Reader
from tailrace_runtime.kafka.scanning import scan
from tailrace_runtime.kafka.topics import Topic


class DeletedStreams:
    """A copy of the `deletions` topic, in the SQLite table `deleted`."""

    def __init__(self, cluster: Cluster, db: sqlite3.Connection) -> None:
        self._cluster, self._db = cluster, db
        db.execute("CREATE TABLE deleted (id TEXT PRIMARY KEY) WITHOUT ROWID")

    async def load(self) -> None:
        async for messages in scan(Reader(self._cluster, Topic.DELETIONS, 0), self._cluster, 0):
            rows = [(message.key.decode(errors="replace"),) for message in messages if message.value]
            self._db.executemany("INSERT OR IGNORE INTO deleted VALUES (?)", rows)

    def has(self, stream_id: str) -> bool:
        return self._db.execute("SELECT 1 FROM deleted WHERE id = ?", (stream_id,)).fetchone() is not None
