"""One stream that this gateway started, from its request record to its last event."""

import asyncio
import contextlib
import logging
from dataclasses import dataclass

from tailrace_gateway import instruments
from tailrace_gateway.admission.keys import Allowance
from tailrace_gateway.errors import ApiError
from tailrace_gateway.models.routing import Router
from tailrace_gateway.streams.inbox import Inbox
from tailrace_runtime.clock import now_ms
from tailrace_runtime.codec import encode
from tailrace_runtime.kafka.outbox import Parcel, Refused
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.kafka.writer import Writer
from tailrace_runtime.settings import GatewaySettings
from tailrace_schemas.clean import CANCELLED
from tailrace_schemas.ids import member_lane
from tailrace_schemas.job import Job
from tailrace_schemas.requests import Generate
from tailrace_schemas.results import Head, Start, result_key
from tailrace_schemas.tokens import (
    NOT_STARTED,
    RECORDS_LOST,
    Cancelled,
    Entry,
    Failed,
    Failure,
    Opened,
    Pointer,
)

log = logging.getLogger("tailrace.gateway")
# If no engine has opened the stream by then, the gateway does, so that the pipeline can look after it.
OPEN_AFTER_S = 1
# On top of the time that finding another engine may take.
START_MARGIN_S = 20
# The pipeline's own verdict on a deadline gets this long to arrive.
DEADLINE_MARGIN_S = 2
LAST_WORD_S = 15
LARGE_REQUEST_BYTES = 256 << 10
DEADLINE = Failure(
    code="deadline_exceeded", message="The request did not finish before its deadline.", status=504
)
_REFUSED = Failure(code="kafka_refused", message="Kafka refused the request; the gateway's log says why.")
_BACKLOG_FULL = Failure(
    code="unavailable", message="Too much is waiting to be written to Kafka; try again shortly.", status=503
)


def start_wait(settings: GatewaySettings) -> float:
    """The seconds after which a request that has not started fails."""
    return settings.heartbeat_timeout + settings.engine_wait + START_MARGIN_S


def seconds_left(deadline_ms: float) -> float:
    """Until the gateway enforces a deadline itself."""
    return (deadline_ms - now_ms()) / 1000 + DEADLINE_MARGIN_S


@dataclass(frozen=True)
class Wiring:
    """What all flights share."""

    settings: GatewaySettings
    inbox: Inbox
    router: Router
    writer: Writer
    # For large records, which would hold the others up.
    bulk_writer: Writer

    @property
    def backlog(self) -> int:
        return self.writer.backlog + self.bulk_writer.backlog


class _NoRoom(Exception):
    pass


class Flight:
    def __init__(self, wiring: Wiring, opened: Opened, head: Head, allowance: Allowance) -> None:
        """Counts against the key and the engine until `close`."""
        assert opened.engine is not None
        allowance.begin(opened.prompt_tokens)
        wiring.router.count(opened.engine, opened.choices)
        self._wiring, self._lane, self._allowance, self._engine = (
            wiring,
            member_lane(opened.engine),
            allowance,
            opened.engine,
        )
        self.opened, self.head = opened, head
        # Whether the caller is told the id before the stream ends.
        self.introduced = False
        self.subscription = wiring.inbox.subscribe(opened.id)
        self.subscription.on_lost = self._give_up_as_lost
        self._in_lane = self._called_off = False
        self._parcels: list[Parcel] = []

    async def submit(self, job: Job, start: Start | None, *, in_background: bool) -> None:
        """Returns once an engine has accepted the job, or the log holds a background one."""
        subscription, wait_s = self.subscription, start_wait(self._wiring.settings)
        # A little before this gateway gives up, so that an engine that is just in time is also heard in time.
        start_by = min(now_ms() + (wait_s - DEADLINE_MARGIN_S) * 1000, self.opened.deadline)
        try:
            async with asyncio.timeout(min(wait_s, self.check())):
                if start:
                    # First, or a stream could run, and be billed, although its client gets an error.
                    key = result_key(self.opened.id, "start")
                    await self._write(Topic.RESULTS, self._wiring.inbox.lane, encode(start), key)
                lane = member_lane(self._engine)
                record = encode(Generate(opened=self.opened, job=job, start_by=start_by))
                offset = await self._write(Topic.REQUESTS, lane, record, self._engine.encode())
                self.opened.request = Pointer(lane=lane, offset=offset)
                if in_background:
                    self._append()
                    await self._wiring.writer.flush(Topic.TOKENS)
                    return
                while not (subscription.next or subscription.last):
                    await subscription.wait(OPEN_AFTER_S)
                    self._append()
        except TimeoutError:
            self.give_up(NOT_STARTED)
        except Refused as refusal:
            log.error("%s", refusal, extra={"fields": {"request_id": self.opened.id}})
            self.give_up(_REFUSED)
        except _NoRoom:
            self._drop(_BACKLOG_FULL)
        if subscription.last and subscription.last[1] == "error" and len(subscription.pending) == 1:
            raise ApiError.from_failure(Failure.model_validate(subscription.last[2]))
        instruments.START.observe(self.opened.model, (now_ms() - self.opened.t) / 1000)

    def check(self) -> float:
        """Enforces the deadline, should the pipeline not. Returns the seconds left."""
        left = seconds_left(self.opened.deadline)
        if left <= 0:
            self.give_up(DEADLINE)
        return left

    def give_up(self, failure: Failure) -> None:
        if not self.subscription.last:
            self._called_off = True
            self._append(Failed(t=now_ms(), id=self.opened.id, error=failure))
            self.subscription.fail(failure)

    def cancel(self, reason: str) -> None:
        if not self._has_left:
            self._drop(Failure(code=CANCELLED, message=f"The request was cancelled ({reason}).", status=499))
        elif not self._called_off:
            self._called_off = True
            self._append(Cancelled(t=now_ms(), id=self.opened.id, reason=reason))

    async def until_end(self) -> None:
        subscription = self.subscription
        subscription.on_events = lambda: subscription.wake() if subscription.last else None
        while not subscription.last:
            await subscription.wait(self.check())

    async def see_out(self) -> None:
        """After the client has gone: waits for the end, to charge the key and free its place."""
        subscription = self.subscription

        def discard() -> None:
            subscription.pending.clear()
            if subscription.last:
                subscription.wake()

        subscription.on_events = discard
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LAST_WORD_S if self._called_off else None):
                while not subscription.last:
                    await subscription.wait(self.check())

    def close(self) -> None:
        opened, last = self.opened, self.subscription.last
        ending = last[2] if last and isinstance(last[2], dict) else {}
        tokens = ending.get("usage", {}).get("completion_tokens", 0)
        self._wiring.inbox.unsubscribe(self.subscription)
        self._wiring.router.count(self._engine, -opened.choices)
        self._allowance.end(tokens)
        duration_ms = now_ms() - opened.t
        instruments.DURATION.observe(opened.model, duration_ms / 1000)
        fields = {
            "request_id": opened.id,
            "model": opened.model,
            "outcome": ending.get("code", "completed" if last else "unknown"),
            "prompt_tokens": opened.prompt_tokens,
            "completion_tokens": tokens,
            "duration_ms": round(duration_ms, 1),
            "key_name": opened.key_name,
            "x_request_id": opened.x_request_id,
            "traceparent": opened.traceparent,
        }
        log.info("Request ended", extra={"fields": fields})

    def leave(self) -> None:
        """The client has gone. A stream goes on without it only if it asked for that, and knows the id."""
        # Events that the gateway made up for its own reader have not ended the stream in the log.
        if not (self.opened.detached and self.introduced) and not self.ended_in_log:
            self.cancel("client_disconnected")

    @property
    def ended_in_log(self) -> bool:
        return self.subscription.last is not None and not self.subscription.failed_here

    @property
    def _has_left(self) -> bool:
        """Whether Kafka may know of the stream."""
        return any(parcel.has_left for parcel in self._parcels)

    async def _write(self, topic: Topic, lane: int, value: bytes, key: bytes) -> int:
        """When the request's task is cancelled, what has not left is withdrawn."""
        wiring = self._wiring
        # A value that exceeds the bound by itself may still go when nothing else waits.
        if wiring.backlog and wiring.backlog + len(value) > wiring.settings.max_unsent_bytes:
            raise _NoRoom
        writer = wiring.bulk_writer if len(value) > LARGE_REQUEST_BYTES else wiring.writer
        self._parcels.append(parcel := writer.post(topic, lane, value, key))
        assert parcel.written is not None
        return await parcel.written

    def _drop(self, failure: Failure) -> None:
        """Ends the stream, and adds nothing to Kafka unless part of it is there."""
        if self._has_left:
            self.give_up(failure)
        else:
            self.subscription.fail(failure)

    def _give_up_as_lost(self) -> None:
        """With `opened` again, so that a pipeline that no longer knows the stream still accounts for it."""
        self._append(self.opened)
        self.give_up(RECORDS_LOST)

    def _append(self, *entries: Entry) -> None:
        """To the stream's lane, after `opened` unless that is known to be there."""
        if not (self._in_lane or self.subscription.next):
            entries, self._in_lane = (self.opened, *entries), True
        if entries:
            self._wiring.writer.add_to_frame(
                Topic.TOKENS, self._lane, encode([entry.model_dump() for entry in entries])
            )
