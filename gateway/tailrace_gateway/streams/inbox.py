"""Reads this gateway's `clean` lane, and hands each event to those who wait for its stream."""

import asyncio
from collections.abc import Callable
from typing import Any

from tailrace_runtime.clock import now_ms
from tailrace_runtime.codec import BadRecord, decode_frame
from tailrace_runtime.kafka.dead_letters import set_aside
from tailrace_runtime.kafka.follower import Follower
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.kafka.writer import Writer
from tailrace_schemas.clean import TERMINAL, UNNUMBERED, Event, Usage
from tailrace_schemas.ids import stream_address
from tailrace_schemas.tokens import RECORDS_LOST, Failure


class Subscription:
    """One reader's view of one stream: each event once, in order."""

    __slots__ = (
        "_waiter",
        "absent",
        "address",
        "failed_here",
        "id",
        "joining",
        "last",
        "next",
        "on_events",
        "on_lost",
        "pending",
        "touched",
    )

    def __init__(self, stream_id: str, *, joining: bool = False) -> None:
        address = stream_address(stream_id)
        assert address is not None
        self.id, self.address = stream_id, address
        # It joins a running stream, whose events will be said again from the first.
        self.joining = joining
        self.absent = self.failed_here = False
        self.next = 0
        self.pending: list[Event] = []
        # The event that ended the stream. It is also the last of `pending`.
        self.last: Event | None = None
        self.on_events: Callable[[], None] = self.wake
        # Called when Kafka has lost so much of the stream that it would never end.
        self.on_lost: Callable[[], None] = lambda: self.fail(RECORDS_LOST)
        self.touched = False
        self._waiter: asyncio.Future[None] | None = None

    def wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def wait(self, seconds: float) -> None:
        """Until `wake`, or for that long."""
        loop = asyncio.get_running_loop()
        self._waiter = loop.create_future()
        timer = loop.call_later(max(seconds, 0.001), self.wake)
        try:
            await self._waiter
        finally:
            timer.cancel()

    def fail(self, failure: Failure) -> None:
        """Ends the stream for this reader alone."""
        self.failed_here = self.failed_here or not self.last
        usage = dict.fromkeys(Usage.model_fields, 0)
        self._end((0, "error", {**failure.model_dump(), "usage": usage, "t": now_ms()}))
        self.wake()

    def out_of_turn(self, sequence: int, event: Event) -> None:
        """Nearly always a repeat."""
        if sequence == UNNUMBERED:
            if event[1] == "error":
                self._end(event)
            self.absent = self.absent or event[1] == "absent"
        elif sequence > self.next and not self.joining:
            self.fail(RECORDS_LOST)

    def _end(self, event: Event) -> None:
        if not self.last:
            self.last = event
            self.pending.append(event)


class Inbox:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._subscriptions: dict[str, list[Subscription]] = {}
        self.lane = 0

    def subscribe(self, stream_id: str, *, joining: bool = False) -> Subscription:
        subscription = Subscription(stream_id, joining=joining)
        self._subscriptions.setdefault(stream_id, []).append(subscription)
        return subscription

    def unsubscribe(self, subscription: Subscription) -> None:
        others = self._subscriptions[subscription.id]
        others.remove(subscription)
        if not others:
            del self._subscriptions[subscription.id]

    def subscriptions(self) -> list[Subscription]:
        return [subscription for same_stream in self._subscriptions.values() for subscription in same_stream]

    def has(self, subscription: Subscription) -> bool:
        return subscription in self._subscriptions.get(subscription.id, ())

    async def run(self, follower: Follower) -> None:
        async for messages in follower.batches():
            touched: list[Subscription] = []
            for message in messages:
                try:
                    self._sort(decode_frame(message.value, "events"), touched)
                except BadRecord as error:
                    set_aside(self._writer, Topic.CLEAN, self.lane, message, error)
            # However many frames came, each socket is written once.
            for subscription in touched:
                subscription.touched = False
                subscription.on_events()

    def _sort(self, rows: list[Any], touched: list[Subscription]) -> None:
        find, problem = self._subscriptions.get, None
        for row in rows:
            try:
                for subscription in find(row[0], ()):
                    event = (row[2], row[3], row[4])
                    if row[1] != subscription.next or subscription.last:
                        subscription.out_of_turn(row[1], event)
                    else:
                        if event[1] in TERMINAL:
                            subscription.last = event
                        subscription.next += 1
                        subscription.pending.append(event)
                    if not subscription.touched:
                        subscription.touched = True
                        touched.append(subscription)
            except (LookupError, TypeError) as error:
                problem = error
        if problem:
            raise BadRecord(f"not an event: {problem!r}")
