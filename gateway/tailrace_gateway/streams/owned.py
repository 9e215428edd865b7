"""One stream that this gateway started, from its request record to its last event."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from enum import IntEnum, auto
from typing import TypeAlias

from tailrace_gateway import instruments
from tailrace_gateway.limits.allowance import Allowance
from tailrace_gateway.limits.pools import Hold
from tailrace_gateway.storage.stream_store import StreamStore
from tailrace_gateway.streams.feed import DISCONNECTED, Feed, Subscription
from tailrace_gateway.streams.records import OpeningRecords
from tailrace_gateway.streams.transport import StreamTransport
from tailrace_runtime.clock import now_ms
from tailrace_runtime.encoding.event_log import START, EventLog
from tailrace_runtime.kafka.outbox import PendingWrite, Refused
from tailrace_runtime.kafka.topics import Topic
from tailrace_schemas.records.clean import ClientLeft, GaveUp
from tailrace_schemas.records.ids import member_lane
from tailrace_schemas.records.results import Head
from tailrace_schemas.records.tokens import (
    NOT_STARTED,
    RECORDS_LOST,
    Delivered,
    Entry,
    Failure,
    Opened,
    Pointer,
    Watched,
)

log = logging.getLogger("tailrace.gateway")
# If no engine has opened the stream after this long, the gateway does, so that the pipeline tracks it.
OPEN_AFTER_S = 1
LAST_EVENT_WAIT_S = 15
_REFUSED = Failure(code="kafka_refused", message="Kafka refused the request; the gateway's log says why.")
_BACKLOG_FULL = Failure(
    code="unavailable", message="Too much is waiting to be written to Kafka; try again shortly.", status=503
)
# This gets a stream's id before anything is written to Kafka.
Claim: TypeAlias = Callable[[str], Awaitable[None]]


class _BacklogFull(Exception):
    pass


class Stage(IntEnum):
    """How much of a stream this gateway has written. It only moves forward, and may skip stages."""

    PREPARED = auto()
    # Its row is in the database, or its request in Kafka.
    SUBMITTED = auto()
    # Its `opened` entry is in its lane, or on its way there.
    OPENED = auto()
    # An entry that records how it ended for the client is also in its lane, or on its way there.
    ENDED = auto()


class OwnedStream:
    def __init__(
        self, transport: StreamTransport, opened: Opened, head: Head, allowance: Allowance, memory: Hold
    ) -> None:
        """The stream counts against its API key and its engine until `close`."""
        assert opened.engine is not None
        self._transport, self._allowance, self._engine = transport, allowance, opened.engine
        self.opened, self.head, self.head_bytes = opened, head, 0
        self.feed = Feed(opened.id, opened.deadline, memory, keeps_all=opened.keep)
        self.feed.owner = self
        self.subscription = Subscription(self.feed)
        # Whether the caller gets the id before the stream ends.
        self.client_knows_id = False
        # This is 2 for a stream that lists its tokens, and 0 for one that makes none.
        self.events_per_token = 1
        self._tokens_charged = 0
        # Another process may take the stream over from a claim in the database.
        self._has_successor = False
        self._stage = Stage.PREPARED
        self._writing: PendingWrite | None = None
        transport.inbox.use(self.feed)
        self._count(1)

    @property
    def request_offset(self) -> int | None:
        return self.opened.request.offset if self.opened.request else None

    def model_version(self) -> str | None:
        """Return the version that the first event names. Call this before any event has been read."""
        events, _ = self.feed.log.read(START)
        starts = (payload for _, kind, payload in events[:1] if kind == "start" and payload)
        return next((payload.get("model_version") for payload in starts), None)

    @property
    def has_output(self) -> bool:
        """Whether output has arrived. The first event only means that an engine accepted the request."""
        return self.feed.next > 1

    @property
    def is_opened(self) -> bool:
        return self._stage >= Stage.OPENED

    @property
    def needs_receipt(self) -> bool:
        """Whether the stream's metrics record may be waiting for confirmation of what the client got."""
        return self.opened.confirms_delivery and self._may_be_in_kafka and self._stage < Stage.ENDED

    async def submit(
        self, records: OpeningRecords, store: StreamStore, *, in_background: bool, claim: Claim | None
    ) -> None:
        """Write the request, and wait until an engine accepts it or, in the background, Kafka has it."""
        feed, transport = self.feed, self._transport
        self.head_bytes = records.head_bytes
        self._has_successor = self.opened.queued or (claim is not None and self.opened.detached)
        try:
            async with asyncio.timeout(min(transport.start_wait_s, feed.enforce_deadline())):
                if claim:
                    await claim(self.opened.id)
                if records.stored:
                    # This goes first, or a client could get an error for a stream that runs and is billed.
                    await store.add(records.stored)
                    self._stage = max(self._stage, Stage.SUBMITTED)
                self.opened.request = await self._write_request(records.request)
                if in_background:
                    self._append()
                    if self.opened.renewed:
                        # The stream's id names the lane of the gateway that queued it, not this process's.
                        self._append(Watched(t=now_ms(), id=self.opened.id, lane=transport.inbox.lane))
                    await transport.writer.flush(Topic.TOKENS)
                    return
                while not feed.next:
                    await self.subscription.wait(OPEN_AFTER_S)
                    self._append()
        except TimeoutError:
            # A queued request that never reached Kafka stays in the queue.
            (self._drop if self.opened.queued else self.give_up)(NOT_STARTED)
        except Refused as refusal:
            log.error("%s", refusal, extra={"fields": {"request_id": self.opened.id}})
            self.give_up(_REFUSED)
        except _BacklogFull:
            self._drop(_BACKLOG_FULL)
        if feed.next == 1:
            feed.raise_if_failed()
        if not self.opened.mirror_of:
            instruments.START.observe(self.opened.model, (now_ms() - self.opened.t) / 1000)

    async def gather(self) -> list[EventLog]:
        return await self.subscription.gather(self.opened.choices)

    def give_up(self, failure: Failure) -> None:
        if not self.feed.last:
            if failure == RECORDS_LOST:
                # Repeat `opened`, so that a pipeline that has lost the stream still accounts for it.
                self._append(self.opened)
            self._record_ending(failure)
            self.feed.fail(failure)

    def leave(self) -> None:
        """Handle the client's exit. The stream runs on only if its client or a successor can find it."""
        self.subscription.skip_all()
        last, cut_short = self.feed.last, self.subscription.cut_short
        if self.opened.detached and self.client_knows_id and not self.opened.queued:
            return
        if last and not self.feed.failed_here:
            if cut_short:
                self._record_ending(cut_short)
        elif self._has_successor or not self._may_be_in_kafka:
            # No ending is written to Kafka, since whoever holds the claim collects or cancels the stream.
            if self.opened.request:
                # The receipt counts only after `opened`.
                self._append()
            self.feed.fail(DISCONNECTED)
        elif self._stage < Stage.ENDED:
            self._record_ending(cut_short or (Failure.model_validate(last.payload) if last else DISCONNECTED))

    async def wait_for_end(self) -> None:
        """Wait for the end after `leave`, so that `close` can charge the key and release its counts."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LAST_EVENT_WAIT_S if self._stage is Stage.ENDED else None):
                while not self.feed.last:
                    await self.subscription.wait(self.feed.enforce_deadline())

    def meter(self) -> None:
        """Charge the key for an estimate of the output so far, since only the last event has the usage."""
        if not self.events_per_token:
            return
        tokens = self.feed.next // self.events_per_token - 1
        if tokens > self._tokens_charged and not self.feed.last:
            self._allowance.tokens.spend(tokens - self._tokens_charged)
            self._tokens_charged = tokens

    def close(self) -> None:
        opened, last = self.opened, self.feed.last
        ending = last.payload if last and isinstance(last.payload, dict) else {}
        tokens = ending.get("usage", {}).get("completion_tokens", 0)
        # With images, the prompt has more tokens than were charged at the start.
        prompt_tokens = max(ending.get("usage", {}).get("prompt_tokens", 0), opened.prompt_tokens)
        self.subscription.close()
        self.feed.owner = None
        self._transport.inbox.release(self.feed)
        self._count(-1)
        if last and not self.feed.failed_here:
            self._allowance.tokens.spend(tokens - self._tokens_charged + prompt_tokens - opened.prompt_tokens)
        duration_ms = now_ms() - opened.t
        if not opened.mirror_of:
            instruments.DURATION.observe(opened.model, duration_ms / 1000)
        fields = {
            "request_id": opened.id,
            "model": opened.model,
            "outcome": ending.get("code", "completed" if last else "unknown"),
            "prompt_tokens": prompt_tokens,
            "completion_tokens": tokens,
            "duration_ms": round(duration_ms, 1),
            "key_name": opened.key_name,
            "x_request_id": opened.x_request_id,
            "traceparent": opened.traceparent,
        }
        # Queued requests would flood the log, and they have their metrics records anyway.
        (log.debug if opened.queued else log.info)("Request ended", extra={"fields": fields})

    @property
    def _may_be_in_kafka(self) -> bool:
        return self._stage > Stage.PREPARED or (self._writing is not None and self._writing.was_sent)

    def _count(self, streams: int) -> None:
        choices = streams * self.opened.choices
        self._allowance.streams.change(streams)
        self._allowance.count_choices(self.opened.model_hash, choices)
        self._transport.loads.count(self.opened.decode_engine or self._engine, choices)

    async def _write_request(self, value: bytes) -> Pointer:
        """Cancelling the task withdraws the record if it is unsent."""
        if not (writer := self._transport.writer_for(len(value), self._allowance)):
            raise _BacklogFull
        lane = member_lane(self._engine)
        self._writing = pending = writer.send_tracked(Topic.REQUESTS, lane, value, self._engine.encode())
        assert pending.written is not None
        self._allowance.unsent_bytes += len(value)
        try:
            offset = await pending.written
        finally:
            self._allowance.unsent_bytes -= len(value)
        self._stage, self._writing = max(self._stage, Stage.SUBMITTED), None
        return Pointer(lane=lane, offset=offset)

    def _drop(self, failure: Failure) -> None:
        """End the stream, and write nothing to Kafka unless some of its records may be there already."""
        if self._may_be_in_kafka:
            self.give_up(failure)
        else:
            self.feed.fail(failure)

    def _record_ending(self, failure: Failure) -> None:
        """End the stream if it still runs, and record what the client got for the metrics and console."""
        t, stream_id, sent = now_ms(), self.opened.id, self.feed.next if self.client_knows_id else 0
        if self.opened.detached and self.client_knows_id:
            # If the stream has ended already, the client can still fetch its answer, so its record stands.
            self._append(Delivered(t=t, id=stream_id))
        if failure == DISCONNECTED:
            self._append(ClientLeft(t=t, id=stream_id, events_sent=sent))
        else:
            self._append(GaveUp(t=t, id=stream_id, events_sent=sent, error=failure))
        self._stage = Stage.ENDED

    def _append(self, *entries: Entry) -> None:
        """Append entries to the stream's lane, preceded by `opened` unless the lane is known to have it."""
        if self._stage < Stage.OPENED and not self.feed.has_pipeline_events:
            entries, self._stage = (self.opened, *entries), Stage.OPENED
        if entries:
            self._transport.append(self.feed.address.tokens_lane, *entries)
