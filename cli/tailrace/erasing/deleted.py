"""Tells a command which streams have been deleted."""

import contextlib
import sqlite3
from collections.abc import Iterable

from tailrace.analytics.log import scan
from tailrace.analytics.output import remark
from tailrace_gateway.streams.results.deletions import COVERAGE_KEY
from tailrace_runtime.codec import BadRecord, decode, validate
from tailrace_runtime.errors import UserError
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.reader import Reader
from tailrace_runtime.kafka.topics import Topic
from tailrace_schemas.deletions import Coverage
from tailrace_schemas.ids import stream_address


class DeletedStreams:
    """Fills the table `deleted`."""

    def __init__(self, cluster: Cluster, db: sqlite3.Connection) -> None:
        self._cluster, self._db = cluster, db
        db.execute("CREATE TABLE deleted (id TEXT PRIMARY KEY) WITHOUT ROWID")

    async def load(self, ids: Iterable[str] = ()) -> None:
        """If `deletions` may lack some, it looks in `results` too, but only for those of `ids`."""
        if await self._read_copies():
            return
        since: dict[int, int] = {}
        for address in filter(None, map(stream_address, ids)):
            if (lane := address.clean_lane) < self._cluster.partitions(Topic.RESULTS):
                since[lane] = min(address.created_ms, since.get(lane, address.created_ms))
        for lane, since_ms in since.items():
            async for messages in scan(Reader(self._cluster, Topic.RESULTS, lane), self._cluster, since_ms):
                for message in messages:
                    if message.key.endswith(b"/deleted"):
                        self._add(message.key.removesuffix(b"/deleted"))

    def has(self, stream_id: str) -> bool:
        return self._db.execute("SELECT 1 FROM deleted WHERE id = ?", (stream_id,)).fetchone() is not None

    async def _read_copies(self) -> bool:
        """Returns whether they are complete."""
        cluster, is_complete = self._cluster, False
        if problem := cluster.problem(Topic.DELETIONS):
            self._go_without(problem)
            return False
        try:
            async for messages in scan(Reader(cluster, Topic.DELETIONS, 0), cluster, 0):
                for message in messages:
                    if message.key == COVERAGE_KEY:
                        with contextlib.suppress(BadRecord):
                            is_complete = validate(Coverage, decode(message.value)).complete
                    elif message.value:
                        self._add(message.key)
        except UserError as refusal:
            self._go_without(str(refusal).removesuffix("."))
            return False
        return is_complete

    def _go_without(self, reason: str) -> None:
        outcome = "is slow" if Topic.RESULTS in self._cluster.names else "is off"
        remark(f"The search for deleted streams {outcome}: {reason}.")

    def _add(self, stream_id: bytes) -> None:
        self._db.execute("INSERT OR IGNORE INTO deleted VALUES (?)", (stream_id.decode(errors="replace"),))
