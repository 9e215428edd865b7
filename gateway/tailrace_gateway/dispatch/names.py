"""The model names for which work may wait. Any other is a mistake, which should fail at once."""

import asyncio
from collections.abc import Iterable

from tailrace_runtime.encoding.records import encode
from tailrace_runtime.kafka.chunks import WholeRecord
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.follower import Follower
from tailrace_runtime.kafka.reader import Reader
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.kafka.writer import Writer
from tailrace_schemas.records.heartbeats import Heartbeat
from tailrace_schemas.records.queue import ServedName

STORE_INTERVAL_S = 0.5


class ModelNames:
    def __init__(self, cluster: Cluster, writer: Writer, named_by_flag: Iterable[str]) -> None:
        self._cluster, self._writer = cluster, writer
        self._served: set[str] = set()
        self._stored: set[str] = set()
        self.known = set(named_by_flag)

    def knows(self, model: str | None, allowed: list[str] | None) -> bool:
        return model in self.known and (allowed is None or model in allowed)

    def on_heartbeat(self, beat: Heartbeat) -> None:
        if beat.role == "engine":
            self._served.update(beat.names)
            self.known.update(beat.names)

    async def load(self) -> int:
        """Read the stored names, and return the offset from which to `follow`."""
        reader = Reader(self._cluster, Topic.MODEL_NAMES, 0)
        async for records in reader.until():
            self._take(records)
        return reader.offset

    async def follow(self, offset: int) -> None:
        follower = Follower(self._cluster, Topic.MODEL_NAMES, 0)
        follower.on_loss = self._stored.clear
        await follower.seek(offset)
        async for records in follower.fetched():
            self._take(records)

    async def keep_storing(self) -> None:
        while True:
            for name in self._served - self._stored:
                self._writer.send(Topic.MODEL_NAMES, 0, encode(ServedName()), name.encode())
                self._stored.add(name)
            await asyncio.sleep(STORE_INTERVAL_S)

    def _take(self, records: list[WholeRecord]) -> None:
        names = {record.key.decode(errors="replace") for record in records if record.value}
        for held in (self._stored, self._served, self.known):
            held.update(names)
