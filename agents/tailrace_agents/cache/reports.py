"""Writes an engine's `CacheReport`s: changes promptly, and the whole cache periodically."""

import asyncio
import contextlib
import logging
import time
from array import array
from collections.abc import Callable

from tailrace_agents.cache.held import HeldPrefixes
from tailrace_agents.cache.unread import PendingPrefills
from tailrace_runtime.encoding.records import encode
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.outbox import Refused
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.kafka.writer import Writer
from tailrace_runtime.models.prefixes import NOTICEABLE_TOKENS
from tailrace_schemas.records.heartbeats import Heartbeat
from tailrace_schemas.records.job import pack_tokens
from tailrace_schemas.records.prefixes import CacheReport

log = logging.getLogger("tailrace.engine")
# A change in the unread tokens is reported at once, but no more often than this.
LEAST_INTERVAL_S = 0.005
# A change in the cache alone waits this long, so that more changes can join it.
CACHE_DELAY_S = 0.1
# The whole cache is reported this often, for gateways that have missed a report.
WHOLE_INTERVAL_S = 60
# A reader whose heartbeats have stopped for this long may have missed reports.
READER_SILENCE_S = 30


class CacheReporter:
    def __init__(
        self, engine_id: str, cluster: Cluster, unread: PendingPrefills, requests_offset: Callable[[], int]
    ) -> None:
        self._id, self._unread, self._offset = engine_id, unread, requests_offset
        self._held = unread.held or HeldPrefixes()
        # Reports have their own writer, so that tokens never wait behind one.
        self.writer = Writer(cluster)
        self._due = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._number = self._reported_unread = 0
        self._whole_at = 0.0
        self._readers_seen_at: dict[str, float] = {}
        self._held.on_change, unread.on_change = self._on_cache_change, self._on_unread_change

    def on_heartbeat(self, beat: Heartbeat) -> None:
        """Send a whole report to a new reader, which follows the topic from before it announces `up`."""
        if beat.role in ("gateway", "dispatcher") and beat.state == "up":
            if beat.id not in self._readers_seen_at:
                self._whole_at = 0
                self._due.set()
            self._readers_seen_at[beat.id] = time.monotonic()

    async def run(self) -> None:
        while True:
            try:
                await self.writer.write(Topic.PREFIXES, 0, self._report(), self._id.encode())
            except Refused as refusal:
                log.warning("Routing does not know what this engine holds: %s", refusal)
                await asyncio.sleep(WHOLE_INTERVAL_S)
            await asyncio.sleep(LEAST_INTERVAL_S)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._due.wait(), self._whole_at - time.monotonic())

    def _on_cache_change(self) -> None:
        self._timer = self._timer or asyncio.get_running_loop().call_later(CACHE_DELAY_S, self._due.set)

    def _on_unread_change(self) -> None:
        if abs(self._unread.tokens - self._reported_unread) >= NOTICEABLE_TOKENS:
            self._due.set()

    def _report(self) -> bytes:
        now = time.monotonic()
        self._due.clear()
        if self._timer:
            self._timer.cancel()
        added, removed = self._held.take_changes()
        if whole := now >= self._whole_at:
            added, removed, self._whole_at = set(self._held.counts), set(), now + WHOLE_INTERVAL_S
            seen = self._readers_seen_at.items()
            self._readers_seen_at = {reader: t for reader, t in seen if now - t < READER_SILENCE_S}
        self._timer, self._number, self._reported_unread = None, self._number + 1, self._unread.tokens
        report = CacheReport(
            engine=self._id,
            number=self._number,
            whole=whole,
            added=pack_tokens(array("I", added)),
            removed=pack_tokens(array("I", removed)),
            unread_tokens=self._unread.tokens,
            requests_offset=self._offset(),
        )
        return encode(report)
