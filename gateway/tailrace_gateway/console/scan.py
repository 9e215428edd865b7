"""Reads one stream's records from a shared lane, in small steps."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from tailrace_runtime.encoding.records import BadRecord, decode_frame
from tailrace_runtime.kafka.chunks import WholeRecord
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.reader import SMALL_FETCH_BYTES, Reader
from tailrace_runtime.kafka.topics import Topic
from tailrace_schemas.records.ids import StreamAddress

MAX_SCANNED_BYTES = 1 << 30
MIN_REST_S = 0.002
REST_PER_WORK = 8
# A record's time and an id's time come from different clocks. They usually agree, so search nearby first.
LOOK_BACK_MS = (1000, 60_000)
LOOK_AHEAD_MS = 120_000


class TooFar(Exception):
    """The scan has reached `MAX_SCANNED_BYTES`."""


class Scan:
    def __init__(self, cluster: Cluster, topic: Topic, stream_id: str, address: StreamAddress) -> None:
        lane = address.clean_lane if topic is Topic.CLEAN else address.tokens_lane
        # Fetches are small, because each is decompressed and searched in one iteration of the event loop.
        self._reader = Reader(cluster, topic, lane, SMALL_FETCH_BYTES)
        self.stream_id, self.address, self._needle = stream_id, address, stream_id.encode()
        self.scanned_bytes = 0
        # These are the timestamps of the last record read, and of the last record of this stream.
        self.reached_ms = self.found_ms = 0
        self._work_s = 0.0

    @property
    def caught_up(self) -> bool:
        return not self._reader.lag

    async def rewind(self, is_first: Callable[[Any], bool]) -> Any:
        """Seek to the stream's first item and return it, or None if it is missing. `more` starts there."""
        reader, created_ms = self._reader, self.address.created_ms
        for look_back in LOOK_BACK_MS:
            reader.seek(await reader.offset_at(created_ms - look_back))
            while True:
                messages = await self._fetch()
                for message, item in self._select(messages):
                    if is_first(item):
                        reader.seek(message.first)
                        return item
                if self.caught_up or (messages and messages[0].timestamp > created_ms + LOOK_AHEAD_MS):
                    break
        return None

    async def more(self) -> list[Any]:
        """Return the stream's next entries or events. Each step entry keeps only this stream's rows."""
        return [item for _, item in self._select(await self._fetch())]

    async def _fetch(self) -> list[WholeRecord]:
        if self.scanned_bytes > MAX_SCANNED_BYTES:
            raise TooFar
        await asyncio.sleep(MIN_REST_S + self._work_s * REST_PER_WORK)
        messages = await self._reader.fetch()
        self.scanned_bytes += sum(len(message.value) for message in messages)
        if messages:
            self.reached_ms = messages[-1].timestamp
        return messages

    def _select(self, messages: list[WholeRecord]) -> list[tuple[WholeRecord, Any]]:
        began = time.thread_time()
        found = [
            (message, item)
            for message in messages
            if self._needle in message.value
            for item in self._ours(message.value)
        ]
        self._work_s = time.thread_time() - began
        if found:
            self.found_ms = found[-1][0].timestamp
        return found

    def _ours(self, frame: bytes) -> list[Any]:
        """Return this stream's items in a frame. Skip a bad frame, which the lane's usual reader reports."""
        clean = self._reader.topic is Topic.CLEAN
        try:
            items = decode_frame(frame, "events" if clean else "entries")
        except BadRecord:
            return []
        if clean:
            return self._our_rows(items)
        ours = []
        for entry in items:
            if not isinstance(entry, dict):
                continue
            if rows := self._our_rows(entry.get("rows")):
                ours.append({**entry, "rows": rows})
            elif entry.get("id") == self.stream_id:
                ours.append(entry)
        return ours

    def _our_rows(self, rows: Any) -> list[Any]:
        if not isinstance(rows, list):
            return []
        return [row for row in rows if isinstance(row, list) and len(row) >= 5 and row[0] == self.stream_id]
