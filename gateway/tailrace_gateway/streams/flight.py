"""One stream that this gateway started, from its request record to its last event."""

import asyncio
import contextlib
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable

from tailrace_gateway import instruments
from tailrace_gateway.admission.allowance import Allowance
from tailrace_gateway.admission.pools import Hold
from tailrace_gateway.errors import ApiError
from tailrace_gateway.streams.event_log import START, EventLog
from tailrace_gateway.streams.feed import DISCONNECTED, Feed, Subscription
from tailrace_gateway.streams.records import OpeningRecords
from tailrace_gateway.streams.wiring import Wiring
from tailrace_runtime.clock import now_ms
from tailrace_runtime.kafka.outbox import Parcel, Refused
from tailrace_runtime.kafka.topics import Topic
from tailrace_schemas.clean import ClientLeft, Event, GaveUp
from tailrace_schemas.ids import member_lane
from tailrace_schemas.results import Head, result_key
from tailrace_schemas.tokens import (
    NOT_STARTED,
    RECORDS_LOST,
    Entry,
    Failure,
    Opened,
    Pointer,
    Watched,
)

log = logging.getLogger("tailrace.gateway")
# If no engine has opened the stream by then, the gateway does, so that the pipeline can look after it.
OPEN_AFTER_S = 1
LAST_WORD_S = 15
_REFUSED = Failure(code="kafka_refused", message="Kafka refused the request; the gateway's log says why.")
_BACKLOG_FULL = Failure(
    code="unavailable", message="Too much is waiting to be written to Kafka; try again shortly.", status=503
)


class _NoRoom(Exception):
    pass


class Flight:
    def __init__(
        self, wiring: Wiring, opened: Opened, head: Head, allowance: Allowance, memory: Hold
    ) -> None:
        """Counts against the key and the engine until `close`."""
        assert opened.engine is not None
        self._wiring, self._allowance, self._engine = wiring, allowance, opened.engine
        self.opened, self.head, self.head_bytes = opened, head, 0
        self.feed = Feed(opened.id, opened.deadline, memory, keeps_all=opened.keep)
        self.feed.owner = self
        self.subscription = Subscription(self.feed)
        # Whether the caller is told the id before the stream ends.
        self.introduced = False
        # Each of its tokens makes two events.
        self.lists_tokens = False
        self.makes_tokens = True
        self._tokens_charged = 0
        self._in_lane = self._called_off = self._has_written = self._has_recorded_ending = False
        self._writing: Parcel | None = None
        wiring.inbox.use(self.feed)
        self._count(1)

    @property
    def request_offset(self) -> int | None:
        return self.opened.request.offset if self.opened.request else None

    def model_version(self) -> str | None:
        """Return the version that the first event names. Ask before any event has been read."""
        events, _ = self.feed.log.read(START)
        starts = (payload for _, kind, payload in events[:1] if kind == "start" and payload)
        return next((payload.get("model_version") for payload in starts), None)

    @property
    def has_output(self) -> bool:
        """Its first event says only that an engine has accepted it."""
        return self.feed.next > 1

    @property
    def needs_receipt(self) -> bool:
        """Whether its metrics record may be waiting to hear what the client was told."""
        return self.opened.confirms_delivery and self._has_left and not self._has_recorded_ending

    async def submit(
        self,
        records: OpeningRecords,
        *,
        in_background: bool,
        claim: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """Returns once an engine has accepted the job, or the log holds a background one."""
        feed, wiring = self.feed, self._wiring
        self.head_bytes = records.head_bytes
        try:
            async with asyncio.timeout(min(wiring.start_wait_s, feed.enforce_deadline())):
                if claim:
                    await claim()
                if records.start:
                    # First, or a stream could run, and be billed, although its client gets an error.
                    key = result_key(self.opened.id, "start")
                    await self._write(Topic.RESULTS, wiring.inbox.lane, records.start, key)
                lane = member_lane(self._engine)
                offset = await self._write(Topic.REQUESTS, lane, records.request, self._engine.encode())
                self.opened.request = Pointer(lane=lane, offset=offset)
                if in_background:
                    self._append()
                    if self.opened.renewed:
                        # Its id names the lane of the gateway that queued it.
                        self._append(Watched(t=now_ms(), id=self.opened.id, lane=wiring.inbox.lane))
                    await wiring.writer.flush(Topic.TOKENS)
                    return
                while not feed.next:
                    await self.subscription.wait(OPEN_AFTER_S)
                    self._append()
        except TimeoutError:
            # What Kafka has not heard of stays in the queue.
            (self._drop if self.opened.queued else self.give_up)(NOT_STARTED)
        except Refused as refusal:
            log.error("%s", refusal, extra={"fields": {"request_id": self.opened.id}})
            self.give_up(_REFUSED)
        except _NoRoom:
            self._drop(_BACKLOG_FULL)
        if feed.next == 1:
            self._raise_if_failed()
        instruments.START.observe(self.opened.model, (now_ms() - self.opened.t) / 1000)

    async def gather(self) -> list[EventLog]:
        """Waits for the end, and returns each choice's events. Raises `ApiError` if the stream fails."""
        subscription, logs = self.subscription, [EventLog() for _ in range(self.opened.choices)]

        def sort(events: list[Event]) -> bool:
            by_choice: defaultdict[int, list[Event]] = defaultdict(list)
            for event in events:
                choice, _, _ = event
                if choice in range(len(logs)):
                    by_choice[choice].append(event)
            self.feed.hold(sum(logs[choice].add(own) for choice, own in by_choice.items()))
            return True

        subscription.sink = sort
        try:
            while not subscription.is_over:
                if subscription.is_behind:
                    sort(subscription.catch_up())
                else:
                    await subscription.wait(self.feed.enforce_deadline())
        finally:
            subscription.skip_all()
        self._raise_if_failed()
        return logs

    def give_up(self, failure: Failure) -> None:
        if not self.feed.last:
            self._called_off = True
            if failure == RECORDS_LOST:
                # So that a pipeline that no longer knows the stream still accounts for it.
                self._append(self.opened)
            self._record_ending(failure)
            self.feed.fail(failure)

    def leave(self) -> None:
        """The client has gone. A stream goes on without it only if it asked for that, and knows the id."""
        self.subscription.skip_all()
        last, cut_short = self.feed.last, self.subscription.cut_short
        if self.opened.detached and self.introduced and not self.opened.queued:
            return
        if last and not self.feed.failed_here:
            if cut_short:
                self._record_ending(cut_short)
        elif self.opened.queued or not self._has_left:
            # Another dispatcher will look after a queued one.
            self.feed.fail(DISCONNECTED)
        elif not self._called_off:
            self._called_off = True
            self._record_ending(cut_short or (Failure.model_validate(last.payload) if last else DISCONNECTED))

    async def see_out(self) -> None:
        """After `leave`: waits for the end, to charge the key and free its place."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LAST_WORD_S if self._called_off else None):
                while not self.feed.last:
                    await self.subscription.wait(self.feed.enforce_deadline())

    def meter(self) -> None:
        """Only the last event tells the tokens, so until then the events stand in for them."""
        if not self.makes_tokens:
            return
        tokens = self.feed.next // (2 if self.lists_tokens else 1) - 1
        if tokens > self._tokens_charged and self.feed.trusts_numbers and not self.feed.last:
            self._allowance.tokens.spend(tokens - self._tokens_charged)
            self._tokens_charged = tokens

    def close(self) -> None:
        opened, last = self.opened, self.feed.last
        ending = last.payload if last and isinstance(last.payload, dict) else {}
        tokens = ending.get("usage", {}).get("completion_tokens", 0)
        # With images, it is more than was charged at the start.
        prompt_tokens = max(ending.get("usage", {}).get("prompt_tokens", 0), opened.prompt_tokens)
        self.subscription.close()
        self.feed.owner = None
        self._wiring.inbox.release(self.feed)
        self._count(-1)
        if last and not self.feed.failed_here:
            self._allowance.tokens.spend(tokens - self._tokens_charged + prompt_tokens - opened.prompt_tokens)
        duration_ms = now_ms() - opened.t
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
        # A backlog would drown the log, and has its metrics records.
        (log.debug if opened.queued else log.info)("Request ended", extra={"fields": fields})

    @property
    def _has_left(self) -> bool:
        """Whether Kafka may know of the stream."""
        return self._has_written or (self._writing is not None and self._writing.has_left)

    def _count(self, streams: int) -> None:
        choices = streams * self.opened.choices
        self._allowance.streams.change(streams)
        self._allowance.count_choices(self.opened.model_hash, choices)
        self._wiring.loads.count(self._engine, choices)

    def _raise_if_failed(self) -> None:
        if (last := self.feed.last) and last.is_error:
            raise ApiError.from_failure(Failure.model_validate(last.payload))

    async def _write(self, topic: Topic, lane: int, value: bytes, key: bytes) -> int:
        """When the request's task is cancelled, what has not left is withdrawn."""
        if not (writer := self._wiring.writer_for(len(value), self._allowance)):
            raise _NoRoom
        self._writing = parcel = writer.post(topic, lane, value, key)
        assert parcel.written is not None
        self._allowance.unsent_bytes += len(value)
        try:
            offset = await parcel.written
        finally:
            self._allowance.unsent_bytes -= len(value)
        self._has_written, self._writing = True, None
        return offset

    def _drop(self, failure: Failure) -> None:
        """Ends the stream, and adds nothing to Kafka unless part of it is there."""
        if self._has_left:
            self.give_up(failure)
        else:
            self.feed.fail(failure)

    def _record_ending(self, failure: Failure) -> None:
        """End the stream if it still runs, and tell the metrics and the console what the client got."""
        self._has_recorded_ending = True
        t, stream_id, sent = now_ms(), self.opened.id, self.feed.next if self.introduced else 0
        if failure == DISCONNECTED:
            self._append(ClientLeft(t=t, id=stream_id, events_sent=sent))
        else:
            self._append(GaveUp(t=t, id=stream_id, events_sent=sent, error=failure))

    def _append(self, *entries: Entry) -> None:
        """To the stream's lane, after `opened` unless that is known to be there."""
        if not (self._in_lane or self.feed.has_heard):
            entries, self._in_lane = (self.opened, *entries), True
        if entries:
            self._wiring.append(self.feed.address.tokens_lane, *entries)
