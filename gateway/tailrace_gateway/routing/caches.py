"""Each engine's prefix cache and unread prompt tokens, according to its reports."""

import logging
from dataclasses import dataclass, field

from tailrace_runtime.encoding.records import BadRecord, decode, validate
from tailrace_runtime.kafka.chunks import WholeRecord
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.follower import Follower
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.membership.roster import Roster
from tailrace_schemas.records.heartbeats import Heartbeat
from tailrace_schemas.records.job import unpack_tokens
from tailrace_schemas.records.prefixes import CacheReport

log = logging.getLogger("tailrace.gateway")


@dataclass(slots=True)
class EngineCache:
    held: set[int] = field(default_factory=set)
    unread_tokens: int = 0
    requests_offset: int = 0
    number: int = 0

    def take(self, report: CacheReport) -> None:
        """Apply a report. After a missed one, the set is approximate until the next whole report."""
        if report.number <= self.number:
            return
        added, removed = unpack_tokens(report.added), unpack_tokens(report.removed)
        if report.whole:
            self.held.clear()
        self.held.update(added)
        self.held.difference_update(removed)
        self.unread_tokens, self.requests_offset = report.unread_tokens, report.requests_offset
        self.number = report.number


class Caches:
    def __init__(self, cluster: Cluster, roster: Roster) -> None:
        self._roster = roster
        self._follower = Follower(cluster, Topic.PREFIXES, 0)
        self._by_engine: dict[str, EngineCache] = {}

    def of(self, engine: Heartbeat) -> EngineCache | None:
        """Return an engine's cache, or None if it sends no reports or they do not reach this process."""
        return None if self._follower.why_stuck() else self._by_engine.get(engine.id)

    async def join(self) -> None:
        """Start following. Call this before the first heartbeat, which makes engines send whole reports."""
        await self._follower.seek()

    async def run(self) -> None:
        async for records in self._follower.fetched():
            for record in records:
                self._take(record)

    def _take(self, record: WholeRecord) -> None:
        try:
            report = validate(CacheReport, decode(record.value))
            self._by_engine.setdefault(report.engine, EngineCache()).take(report)
        except (BadRecord, ValueError) as error:
            log.warning("Skipping the cache report at offset %d: %s", record.first, error)
            return
        if report.whole:
            for engine_id in list(filter(self._roster.is_dead, self._by_engine)):
                del self._by_engine[engine_id]
