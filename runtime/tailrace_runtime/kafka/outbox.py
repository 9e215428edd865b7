"""The queue of writes to one lane, which are delivered in order and retried until Kafka acknowledges them.

One batch is in flight at a time, and writes that arrive meanwhile go into the next. So under load frames grow
and queues do not, nothing waits on a timer, and an unsent write can still be withdrawn.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter

from aiokafka import errors

from tailrace_runtime.errors import UserError
from tailrace_runtime.kafka.chunks import Headers, Outgoing, split
from tailrace_runtime.kafka.clients import TRANSIENT
from tailrace_runtime.kafka.cluster import Cluster, describe
from tailrace_runtime.kafka.producer import Producer
from tailrace_runtime.kafka.topics import AnyTopic, Topic
from tailrace_schemas.base import VERSION

log = logging.getLogger("tailrace.kafka")
RECORD_OVERHEAD_BYTES = 32
SMALLEST_BATCH_LIMIT = 4096
FAILURES_BEFORE_RECONNECTING = 3
_FRAME_START: dict[AnyTopic, bytes] = {
    Topic.TOKENS: b'{"v":%d,"entries":[' % VERSION,
    Topic.CLEAN: b'{"v":%d,"events":[' % VERSION,
}
_TOO_LARGE = (errors.MessageSizeTooLargeError, errors.RecordListTooLargeError)
# These errors mean that Kafka rejected the write. aiokafka reports INVALID_RECORD as `UnknownError`.
_REFUSALS = (
    *(*_TOO_LARGE, errors.TopicAuthorizationFailedError, errors.InvalidTopicError),
    *(errors.InvalidTimestampError, errors.CorruptRecordException, errors.PolicyViolationError),
    errors.UnknownError,
)


class Refused(UserError):
    """Kafka will not take a value."""


class TooLarge(Refused):
    """A value is too large for the topic, and cannot be split into parts."""


@dataclass(eq=False, slots=True)
class PendingWrite:
    """A value, or a piece of a frame."""

    value: bytes | None
    key: bytes | None = None
    in_frame: bool = False
    # This future gets the value's first offset, or `Refused`. Cancelling it withdraws the value. Without a
    # future, even a refused value is retried until an operator has removed the cause.
    written: asyncio.Future[int] | None = None
    # The value was handed to the producer, so Kafka may have it even if it is withdrawn.
    was_sent: bool = False
    headers: Headers = ()
    # The value is never split, because its readers cannot join parts.
    stays_whole: bool = False

    @property
    def size(self) -> int:
        size = len(self.value or b"") + len(self.key or b"") + RECORD_OVERHEAD_BYTES
        for name, value in self.headers:
            size += len(name) + len(value or b"")
        return size

    @property
    def withdrawn(self) -> bool:
        return self.written is not None and self.written.cancelled()


class Outbox:
    def __init__(
        self, cluster: Cluster, producer: Producer, topic: AnyTopic, lane: int, count: Callable[[int], None]
    ) -> None:
        """`count` is called with each change in `backlog`."""
        self.topic, self.lane = topic, lane
        # Bytes that Kafka has not acknowledged.
        self.backlog = 0
        self._cluster, self._producer, self._count = cluster, producer, count
        self._waiting: deque[PendingWrite] = deque()
        self._sending: list[PendingWrite] = []
        # Each future completes when its pending write, and so every earlier write, is finished.
        self._flushes: dict[PendingWrite, list[asyncio.Future[None]]] = {}
        self._work = asyncio.Event()
        self._progress_at = 0.0
        self._error: BaseException | None = None
        self._failures = 0
        self._batch_bytes = 0
        # After a batch is refused, this many writes are sent singly, to find the one that is at fault.
        self._single_sends_left = 0

    @property
    def held_s(self) -> float:
        """Return the seconds for which the backlog has made no progress."""
        return time.monotonic() - self._progress_at if self.backlog else 0

    def why_held(self) -> str:
        cause = describe(self._error) if self._error else "no answer"
        name = self._cluster.names[self.topic]
        return self._cluster.problem(self.topic, self._partition) or f"cannot write to {name}: {cause}"

    def add(self, pending: PendingWrite) -> None:
        if not self.backlog:
            self._progress_at = time.monotonic()
        self._waiting.append(pending)
        self._resize(pending.size)
        if pending.written is not None:
            pending.written.add_done_callback(lambda _: self._withdraw(pending))
        self._work.set()

    def flushed(self) -> asyncio.Future[None]:
        """Return a future that completes when every current write is acknowledged, refused or withdrawn."""
        future = asyncio.get_running_loop().create_future()
        self._wait_behind(self._waiting or self._sending, [future])
        return future

    async def run(self) -> None:
        while True:
            await self._work.wait()
            self._work.clear()
            while self._waiting:
                if self._cluster.problem(self.topic, self._partition):
                    await self._cluster.until_usable(self.topic)
                    await self._cluster.until_usable(self.topic, self._partition)
                else:
                    await self._deliver_batch()

    @property
    def _partition(self) -> int:
        """Return the lane's partition. `metrics` may have fewer partitions, as nothing reads it by lane."""
        if self.topic is Topic.METRICS and (partitions := self._cluster.found.get(Topic.METRICS)):
            return self.lane % len(partitions)
        return self.lane

    async def _deliver_batch(self) -> None:
        limit = self._cluster.batch_limits[self.topic]
        self._take(0 if self._single_sends_left else limit)
        try:
            offsets = await self._send(limit)
        except TRANSIENT as error:
            await self._after_failure(error)
            return
        batch, self._sending = self._sending, []
        self._progress_at, self._error, self._failures = time.monotonic(), None, 0
        self._single_sends_left = max(self._single_sends_left - 1, 0)
        for pending in batch:
            if pending.written is not None and not pending.written.done():
                pending.written.set_result(offsets[pending])
            self._settle(pending, [])

    def _take(self, bytes_left: int) -> None:
        """Move as many waiting writes into the batch as fit, and at least one."""
        while self._waiting and (not self._sending or self._waiting[0].size <= bytes_left):
            pending = self._waiting.popleft()
            self._sending.append(pending)
            pending.was_sent = True
            bytes_left -= pending.size

    async def _send(self, limit: int) -> dict[PendingWrite, int]:
        """Send the batch, and return each record's offset, keyed by the record's first pending write."""
        records: dict[PendingWrite, Outgoing] = {}
        for in_frame, group in groupby(self._sending, attrgetter("in_frame")):
            batch = list(group)
            if in_frame:
                items = b",".join([pending.value or b"" for pending in batch])
                records[batch[0]] = Outgoing(None, b"%s%s]}" % (_FRAME_START[self.topic], items))
            else:
                for pending in batch:
                    records[pending] = Outgoing(pending.key, pending.value, pending.headers)
        pending, record = next(iter(records.items()))
        if record.value is None or len(record.value) <= limit or len(records) > 1 or pending.stays_whole:
            return dict(zip(records, await self._produce(list(records.values())), strict=True))
        offsets = []
        for part in split(record.key, record.value, limit):
            offsets += await self._produce([part])
            self._progress_at = time.monotonic()
            if pending.withdrawn:
                break
        return {pending: offsets[0]}

    async def _produce(self, records: list[Outgoing]) -> list[int]:
        self._batch_bytes = sum(len(record.value or b"") for record in records)
        return await self._producer.send(self._cluster.names[self.topic], self._partition, records)

    async def _after_failure(self, error: BaseException) -> None:
        batch, self._sending, self._error = self._sending, [], error
        self._waiting.extendleft(reversed(batch))
        for pending in batch:
            self._withdraw(pending)
        is_uncut = len(batch) == 1 and batch[0].stays_whole
        if isinstance(error, _TOO_LARGE) and not is_uncut and self._lower_limit():
            return
        if isinstance(error, _REFUSALS):
            if len(batch) > 1:
                self._single_sends_left = len(batch)
                return
            if (written := batch[0].written) is not None and not written.done():
                name = self._cluster.names[self.topic]
                message = (
                    f"Kafka answered {describe(error)} for {name}; `tailrace topics` prints what it needs."
                )
                written.set_exception((TooLarge if isinstance(error, _TOO_LARGE) else Refused)(message))
                self._remove(batch[0])
                return
        self._failures += 1
        if self._failures % FAILURES_BEFORE_RECONNECTING == 0 and not isinstance(error, _REFUSALS):
            self._producer.reconnect()
        await self._cluster.back_off(self.topic, error, self._failures)

    def _lower_limit(self) -> bool:
        """Try to halve the batch limit. Reading `max.message.bytes` needs another ACL, and it can change."""
        limits = self._cluster.batch_limits
        limit = min(self._batch_bytes // 2, limits[self.topic])
        if limit < SMALLEST_BATCH_LIMIT:
            return False
        limits[self.topic] = limit
        name = self._cluster.names[self.topic]
        log.info("%s refused a batch of %d bytes, so it gets at most %d", name, self._batch_bytes, limit)
        return True

    def _withdraw(self, pending: PendingWrite) -> None:
        if pending.withdrawn and pending in self._waiting:
            self._remove(pending)

    def _remove(self, pending: PendingWrite) -> None:
        position = self._waiting.index(pending)
        del self._waiting[position]
        self._settle(pending, [self._waiting[position - 1]] if position else self._sending)

    def _settle(self, pending: PendingWrite, ahead: list[PendingWrite]) -> None:
        self._resize(-pending.size)
        # Free the value, because the caller may keep the pending write for a long time.
        pending.value = None
        if self._flushes:
            self._wait_behind(ahead, self._flushes.pop(pending, []))

    def _wait_behind(
        self, ahead: list[PendingWrite] | deque[PendingWrite], futures: list[asyncio.Future[None]]
    ) -> None:
        futures = [future for future in futures if not future.done()]
        if not ahead:
            for future in futures:
                future.set_result(None)
        elif futures:
            earlier = [future for future in self._flushes.get(ahead[-1], ()) if not future.done()]
            self._flushes[ahead[-1]] = earlier + futures

    def _resize(self, change: int) -> None:
        self.backlog += change
        self._count(change)
