"""Finds streams in the log: whose they are, and where their records lie."""

import contextlib
import math
import re
from collections.abc import AsyncIterator, Iterator
from typing import Any, NamedTuple

from pybase64 import b64decode

from tailrace_gateway.erasing.targets import Targets
from tailrace_runtime.clock import CLOCK_SKEW_MS, now_ms
from tailrace_runtime.database.digests import user_digests
from tailrace_runtime.encoding.records import BadRecord, decode, decode_frame, validate
from tailrace_runtime.kafka.chunks import WholeRecord
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.reader import Reader
from tailrace_runtime.kafka.scanning import scan, with_kafka_timeout
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.kafka.trimming import TopicLane
from tailrace_schemas.records.clean import TERMINAL
from tailrace_schemas.records.ids import stream_address
from tailrace_schemas.records.metrics import RequestMetrics
from tailrace_schemas.records.tokens import Opened

_ID_END = re.compile(rb"[-_]([a-z2-7]{32})(?![a-z2-7])")
_IS_MIRROR = b'"mirror_of":"'
_UNREADABLE = (BadRecord, LookupError, TypeError, ValueError, AttributeError)


class _Described(NamedTuple):
    id: str
    about: Opened | RequestMetrics
    # These are digests.
    users: set[str]


def _lanes(cluster: Cluster, *topics: Topic) -> Iterator[TopicLane]:
    return (TopicLane(topic, lane) for topic in topics for lane in range(cluster.partitions(topic)))


async def find_streams(cluster: Cluster, targets: Targets, since_ms: float) -> dict[str, str | None]:
    """Return the batch, if any, of each stream in the log that belongs to the targets.

    Only `metrics` names the user of a stream whose start has been trimmed. It is read from `since_ms` on, or
    from the log's oldest record.
    """
    found: dict[str, str | None] = {}
    async for stream_id, about, users in _described(cluster, since_ms):
        is_owned = targets.owns(about.key_name, users) and targets.is_old_enough(stream_id)
        if is_owned or about.batch_id in targets.batches or about.response_id in targets.streams:
            found[stream_id] = about.batch_id
    return found


async def find_mirrors(cluster: Cluster, targets: Targets, ids: set[str]) -> set[str]:
    """Return the log's mirrors of these streams, and of any others that the targets' owners have."""
    described = _described(cluster, math.inf, _IS_MIRROR)
    originals = {stream_id: about.mirror_of async for stream_id, about, _ in described if about.mirror_of}
    # A mirror has no API key, and can be in the log for longer than its original.
    others = [address.created_ms for one in {*originals.values()} - ids if (address := stream_address(one))]
    if others and targets.is_by_owner:
        ids = ids | (await find_streams(cluster, targets, min(others))).keys()
    return {mirror for mirror, original in originals.items() if original in ids}


async def _described(cluster: Cluster, since_ms: float, containing: bytes = b"") -> AsyncIterator[_Described]:
    """Yield the starts in the log, and the metrics records from `since_ms` or the log's oldest record on."""
    for lane in _lanes(cluster, Topic.TOKENS, Topic.REQUESTS, Topic.CLEAN):
        if first := await with_kafka_timeout(cluster, Reader(cluster, *lane).first_since(0)):
            since_ms = min(since_ms, first.timestamp)
    for lane in _lanes(cluster, Topic.TOKENS, Topic.REQUESTS, Topic.METRICS):
        async for record in _read(
            cluster, lane, min(since_ms, now_ms()) if lane.topic is Topic.METRICS else 0
        ):
            for found in _describe(record, lane.topic) if containing in record.value else ():
                if stream_address(found.id):
                    yield found


def _describe(record: WholeRecord, topic: Topic) -> list[_Described]:
    with contextlib.suppress(*_UNREADABLE):
        if topic is Topic.METRICS:
            metrics = validate(RequestMetrics, decode(record.value))
            return [_Described(metrics.request_id, metrics, user_digests([metrics.user]))]
        return [
            _Described(one.id, one, user_digests([one.user, *one.other_users]) | {*one.earlier_users})
            for one in _opened_in(record, topic)
        ]
    return []


async def _read(cluster: Cluster, lane: TopicLane, since_ms: float) -> AsyncIterator[WholeRecord]:
    async for records in scan(Reader(cluster, *lane), cluster, since_ms):
        for record in records:
            yield record


def _opened_in(record: WholeRecord, topic: Topic) -> list[Opened]:
    if b'"opened"' not in record.value:
        return []
    entries = (
        decode_frame(record.value, "entries") if topic is Topic.TOKENS else [decode(record.value)["opened"]]
    )
    return [validate(Opened, entry) for entry in entries if entry.get("type") == "opened"]


class Mentions:
    """Each lane's last record that names one of some streams. A `read` goes on where the last ended."""

    def __init__(self, cluster: Cluster, ids: set[str]) -> None:
        self._cluster = cluster
        self._ids = {stream_id[-32:].encode(): stream_id for stream_id in ids}
        created = [address.created_ms for address in map(stream_address, ids) if address]
        self._since_ms = min(created, default=now_ms()) - CLOCK_SKEW_MS
        self._moderated_until_ms = now_ms() + CLOCK_SKEW_MS if ids else 0
        self._readers: dict[TopicLane, Reader] = {}
        self.last: dict[TopicLane, WholeRecord] = {}
        # The streams that are in the log, and those of them whose last event is there.
        self.seen: set[str] = set()
        self.ended: set[str] = set()

    async def read(self) -> bool:
        """Return whether there was a new mention."""
        cluster, before = self._cluster, dict(self.last)
        for lane in _lanes(cluster, Topic.REQUESTS, Topic.TOKENS, Topic.CLEAN, Topic.DEAD_LETTERS):
            if not (reader := self._readers.get(lane)):
                reader = self._readers[lane] = Reader(cluster, *lane)
                reader.seek(await with_kafka_timeout(cluster, reader.offset_at(self._since_ms)))
            batches = reader.until()
            while (records := await with_kafka_timeout(cluster, anext(batches, None))) is not None:
                for record in records:
                    with contextlib.suppress(*_UNREADABLE):
                        self._take(lane, record)
        return self.last != before

    def _take(self, lane: TopicLane, record: WholeRecord) -> None:
        value = b64decode(decode(record.value)["value"]) if lane.topic is Topic.DEAD_LETTERS else record.value
        # A guard may have sent a stream's text to this cluster's classifier, without the stream's id.
        is_copy = lane.topic is Topic.REQUESTS and b'"api":"moderations"' in value
        if is_copy and record.timestamp < self._moderated_until_ms:
            self.last[lane] = record._replace(value=b"")
        if not (named := {self._ids[end] for end in self._ids.keys() & _ID_END.findall(value)}):
            return
        self.last[lane] = record._replace(value=b"")
        self.seen |= named
        # A mirror may have begun after the search for mirrors.
        for opened in (
            _opened_in(record, lane.topic) if lane.topic is Topic.REQUESTS and _IS_MIRROR in value else ()
        ):
            if opened.mirror_of in named:
                self._ids[opened.id[-32:].encode()] = opened.id
                self.seen.add(opened.id)
        rows: list[Any] = decode_frame(value, "events") if lane.topic is Topic.CLEAN else []
        self.ended.update(row[0] for row in rows if row[3] in TERMINAL and row[0] in named)
