"""One partition of a `submissions` topic, which any producer may write, and its answers."""

import asyncio
import contextlib
import logging
from functools import partial
from zlib import crc32

from aiokafka.partitioner import DefaultPartitioner
from cachetools import LRUCache
from sqlalchemy import Connection, delete, select

from tailrace_gateway.dispatch.answers import Answer, openai_line, too_large
from tailrace_gateway.dispatch.backlog import Backlog
from tailrace_gateway.dispatch.completed import CompletedSet
from tailrace_gateway.dispatch.context import DispatchContext
from tailrace_gateway.dispatch.lease import Lease
from tailrace_gateway.dispatch.limiter import Permit
from tailrace_gateway.dispatch.lines import read_line
from tailrace_gateway.dispatch.runner import Label, QueuedRequest
from tailrace_gateway.errors import ApiError
from tailrace_gateway.offload import offload
from tailrace_gateway.retries import first_of, retry_forever
from tailrace_gateway.types import Caller
from tailrace_runtime.database.tables import progress
from tailrace_runtime.encoding.records import decode, encode, validate
from tailrace_runtime.errors import UserError
from tailrace_runtime.kafka.bookmarks import LossCheck, bookmark
from tailrace_runtime.kafka.chunks import Headers, RawRecord
from tailrace_runtime.kafka.follower import Follower
from tailrace_runtime.kafka.outbox import Refused, TooLarge
from tailrace_runtime.kafka.reader import Reader
from tailrace_runtime.kafka.topics import AnyTopic, KeyTopic, Topic
from tailrace_schemas.records.queue import Progress
from tailrace_schemas.records.snapshots import Bookmark

log = logging.getLogger("tailrace.dispatcher")
# The dispatcher reads at most this many offsets past the oldest unanswered submission.
WINDOW = 100_000
SAVE_INTERVAL_S = 0.5
REFUSED_PAUSE_S = 10
FETCH_BYTES, CACHE_BYTES = 256 << 10, 2 << 20


def topics_for(key_name: str | None) -> tuple[AnyTopic, AnyTopic]:
    """Return a key's topics for submissions and for answers."""
    if key_name is None:
        return Topic.SUBMISSIONS, Topic.ANSWERS
    return KeyTopic.of(Topic.SUBMISSIONS, key_name), KeyTopic.of(Topic.ANSWERS, key_name)


class Submissions:
    """Keeps only the offsets of waiting submissions, and reads each record again when it starts."""

    def __init__(self, context: DispatchContext, lease: Lease, key_name: str | None, partition: int) -> None:
        self._context, self._lease, self.key_name, self._partition = context, lease, key_name, partition
        self._cluster = context.cluster
        self._topic, self._answers = topics_for(key_name)
        self._source = f"{self._topic}:{partition}"
        self._done = CompletedSet(Progress())
        self._last_read: Bookmark | None = None
        self._unsaved: list[str] = []
        self._reader = Reader(self._cluster, self._topic, partition, FETCH_BYTES)
        self._reading = asyncio.Lock()
        self._recent: LRUCache[int, RawRecord] = LRUCache(CACHE_BYTES, lambda record: len(record.value) + 256)
        self._follower: Follower | None = None

    @property
    def unread(self) -> int:
        return self._follower.lag if self._follower else 0

    async def run(self) -> None:
        saved = await retry_forever(self._context.database.read, _read_progress, self._source)
        self._done, self._last_read = CompletedSet(saved), saved.last_read
        while True:
            try:
                await self._restore_position()
                follower = Follower(self._cluster, self._topic, self._partition, committed_only=True)
                self._follower = follower
                lost = asyncio.Event()
                follower.on_loss = lost.set
                await first_of(self._work(follower), self._keep_saving(), lost.wait())
            except* UserError as refusals:
                log.error("Cannot read %s: %s", self._cluster.names[self._topic], refusals.exceptions[0])
                await asyncio.sleep(REFUSED_PAUSE_S)

    async def _restore_position(self) -> None:
        check = LossCheck(self._cluster, self._topic, self._partition)
        self._recent.clear()
        if self._last_read and not await check.holds(self._last_read):
            self._done.forget_from(await check.offset_after_loss(self._last_read.timestamp))
            self._last_read = None
        start = await self._reader.start_offset()
        if self._last_read and start > self._done.floor:
            message = "Retention has removed submissions below offset %d of %s, perhaps unanswered"
            log.warning(message, start, self._source)
        self._done.add_range(0, start)
        claimed = self._lease.claimed(self._source)
        self._unsaved += [name for offset, name in claimed.items() if offset in self._done]

    async def _work(self, follower: Follower) -> None:
        expected = self._done.floor
        await follower.seek(expected)
        async with (
            self._context.backlog(self.key_name, self._answer) as backlog,
            contextlib.aclosing(follower.fetched_records()) as fetched,
        ):
            async for records in fetched:
                for record in records:
                    while self._done.floor < expected and record.offset - self._done.floor >= WINDOW:
                        await asyncio.sleep(SAVE_INTERVAL_S)
                    # Transactions and compaction leave gaps.
                    self._done.add_range(expected, record.offset)
                    expected = record.offset + 1
                    if record.offset not in self._done:
                        await self._enqueue(backlog, record)

    async def _enqueue(self, backlog: Backlog[int], record: RawRecord) -> None:
        self._cache_record(record)
        if not self._last_read or record.offset > self._last_read.offset:
            self._last_read = bookmark(record) or self._last_read
        model = None
        with contextlib.suppress(ApiError):
            max_bytes = self._context.transport.settings.max_body_bytes
            model = (await offload(len(record.value), read_line, record.value, max_bytes)).model
        add = backlog.add_now if self._name(record) in self._lease.claims else backlog.add
        add(self._context.backlog_key(model, self._caller), record.offset)

    @property
    def _caller(self) -> Caller:
        allowance = self._context.keyring.allowance(self.key_name)
        return Caller(key_name=self.key_name, allowed_models=allowance.allowed_models)

    def _name(self, record: RawRecord) -> str:
        """Return a request's name. An offset alone would match another record in a recreated topic."""
        return f"{self._source}/{record.offset}/{record.timestamp:x}-{crc32(record.value):x}"

    async def _answer(self, offset: int, permit: Permit) -> None:
        try:
            request, headers = await self._request(offset)
            label, answer = await self._context.runner.answer(self._lease, request, permit)
        except FileNotFoundError:
            log.warning("Retention has removed offset %d of %s before it was answered", offset, self._source)
            self._done.add(offset)
            return
        await self._deliver(request.name, label, answer, headers)
        self._done.add(offset)
        self._unsaved.append(request.name)

    async def _request(self, offset: int) -> tuple[QueuedRequest, Headers]:
        record = await self._record(offset)
        load = partial(self._text, offset)
        return QueuedRequest(self._name(record), self._caller, len(record.value), load), record.headers

    async def _text(self, offset: int) -> bytes:
        return (await self._record(offset)).value

    async def _record(self, offset: int) -> RawRecord:
        async with self._reading:
            if record := self._recent.get(offset):
                return record
            self._reader.seek(offset)
            records = await self._reader.fetch_records()
        if not records or records[0].offset != offset:
            raise FileNotFoundError
        # Cache the nearest records last, so that they stay if not all fit.
        for record in reversed(records):
            self._cache_record(record)
        return records[0]

    def _cache_record(self, record: RawRecord) -> None:
        if len(record.value) < CACHE_BYTES // 2:
            self._recent[record.offset] = record

    async def _deliver(self, name: str, label: Label, answer: Answer, headers: Headers) -> None:
        """Write the answer as one record, since the topic's consumers cannot join Tailrace's chunks."""
        cluster, writer = self._cluster, self._context.transport.bulk_writer
        key = (label.custom_id or "").encode()
        await cluster.until_usable(self._answers)
        partitions = list(range(cluster.partitions(self._answers)))
        partition = DefaultPartitioner()(key, partitions, partitions)
        while True:
            line = openai_line(name, label.custom_id, label.url, answer)
            try:
                await writer.write_whole(self._answers, partition, line, key or None, headers)
                return
            except TooLarge:
                if answer.error:
                    headers = ()
                answer = too_large(answer.stream_id, f"a record of {cluster.names[self._answers]} may be")
            except Refused as refusal:
                log.error("%s", refusal)
                await asyncio.sleep(REFUSED_PAUSE_S)

    async def _keep_saving(self) -> None:
        while True:
            await asyncio.sleep(SAVE_INTERVAL_S)
            if self._unsaved:
                names, self._unsaved = self._unsaved, []
                saved = self._done.as_progress()
                saved.last_read = self._last_read
                await self._lease.finish(names, partial(save_progress, source=self._source, saved=saved))


def _read_progress(connection: Connection, source: str) -> Progress:
    saved = connection.scalar(select(progress.c.progress).where(progress.c.source == source))
    return validate(Progress, decode(saved)) if saved else Progress()


def save_progress(connection: Connection, source: str, saved: Progress) -> None:
    connection.execute(delete(progress).where(progress.c.source == source))
    connection.execute(progress.insert(), {"source": source, "progress": encode(saved)})
