"""Reads and writes the `cluster` topic, a small map in which a cluster remembers its own settings."""

import asyncio
import contextlib
from typing import Any, TypeVar

from tailrace_runtime.encoding.records import BadRecord, decode, encode, validate
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.reader import SMALL_FETCH_BYTES, Reader
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.kafka.writer import Writer
from tailrace_schemas.records.cluster import DATABASE_KEY, RETENTION_KEY, ClusterRecord

R = TypeVar("R", bound=ClusterRecord)
REFRESH_INTERVAL_S = 2


class Registry:
    def __init__(self, cluster: Cluster, writer: Writer) -> None:
        self._reader, self._writer = Reader(cluster, Topic.CLUSTER, 0, SMALL_FETCH_BYTES), writer
        self._values: dict[str, dict[str, Any]] = {}
        self._reading = asyncio.Lock()

    def get(self, key: str, model: type[R]) -> R | None:
        with contextlib.suppress(BadRecord):
            return validate(model, self._values.get(key))
        return None

    def keys(self, prefix: str) -> list[str]:
        return [key for key in self._values if key.startswith(prefix)]

    async def claim(self, key: str, record: R) -> R:
        """Write a record, unless its key has one of that epoch or later. Return the record that counts."""
        held = self.get(key, type(record))
        if held is None or held.epoch < record.epoch:
            await self._write(key, record)
            held = self.get(key, type(record)) or record
            if held != record:
                # Another process came first. Compaction keeps only a key's last record.
                await self._write(key, held)
        return held

    async def replace(self, key: str, record: ClusterRecord) -> None:
        held = self.get(key, ClusterRecord)
        await self.claim(key, record.model_copy(update={"epoch": held.epoch + 1 if held else 0}))

    def remove(self, key: str) -> None:
        self._values.pop(key, None)
        self._writer.send(Topic.CLUSTER, 0, None, key.encode())

    async def refresh(self) -> None:
        """Read the topic to its end."""
        async with self._reading:
            if await self._reader.end_offset() < self._reader.offset:
                self._restore_after_loss()
            async for records in self._reader.until(self._reader.end):
                for record in records:
                    with contextlib.suppress(BadRecord):
                        self._take(record.key.decode(errors="replace"), record.value)

    async def keep_refreshing(self) -> None:
        while True:
            await asyncio.sleep(REFRESH_INTERVAL_S)
            await self.refresh()

    def _take(self, key: str, value: bytes) -> None:
        if not value:
            self._values.pop(key, None)
            return
        fields, held = decode(value), self.get(key, ClusterRecord)
        if held is None or validate(ClusterRecord, fields).epoch > held.epoch:
            self._values[key] = fields

    def _restore_after_loss(self) -> None:
        """Write the settings again, since running processes have their only copies now."""
        self._reader.seek(0)
        for key in self._values.keys() & {DATABASE_KEY, RETENTION_KEY}:
            self._writer.send(Topic.CLUSTER, 0, encode(self._values[key]), key.encode())

    async def _write(self, key: str, record: ClusterRecord) -> None:
        await self._writer.write(Topic.CLUSTER, 0, encode(record), key.encode())
        await self.refresh()
