"""One stream's events at this gateway, and its readers."""

import asyncio
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable
from enum import Enum, auto
from typing import Protocol

from tailrace_gateway.errors import ApiError
from tailrace_gateway.limits.pools import Hold
from tailrace_runtime.clock import now_ms
from tailrace_runtime.encoding.event_log import START, EventLog, LogPosition
from tailrace_runtime.events import EventCursor, error_event
from tailrace_schemas.records.clean import CLIENT_DISCONNECTED, UNNUMBERED, Event, cancellation
from tailrace_schemas.records.ids import stream_address
from tailrace_schemas.records.tokens import RECORDS_LOST, Failure

# After a deadline, the gateway waits this long for the pipeline's own error.
DEADLINE_MARGIN_S = 2
DEADLINE = Failure(
    code="deadline_exceeded", message="The request did not finish before its deadline.", status=504
)
DISCONNECTED = cancellation(CLIENT_DISCONNECTED)


class StreamOwner(Protocol):
    @property
    def is_opened(self) -> bool: ...

    def give_up(self, failure: Failure) -> None: ...


class FeedState(Enum):
    # This gateway started the stream, and gets its events from the first.
    FOLLOWING = auto()
    # Another gateway started it, so the pipeline was asked to send its events here too.
    JOINED = auto()
    # The pipeline has answered that the stream is not open.
    ABSENT = auto()
    # This gateway created the last event itself, so the stream may still be running.
    FAILED_HERE = auto()


class Feed(EventCursor):
    """Delivers events straight to the readers who keep up, and logs them for the others."""

    def __init__(self, stream_id: str, deadline_ms: float, memory: Hold, *, keeps_all: bool) -> None:
        """Without `keeps_all`, the feed has one reader and keeps only that reader's unread events."""
        super().__init__()
        address = stream_address(stream_id)
        assert address is not None
        self.id, self.address, self.memory, self.keeps_all = stream_id, address, memory, keeps_all
        self._deadline_ms = deadline_ms
        self.log = EventLog()
        self.subscriptions: list[Subscription] = []
        # These events were read from the lane and have not been delivered yet.
        self.arrived: list[Event] = []
        # Each delivered event leaves a checksum here, with which its repeats are compared.
        self._checksums = array("I")
        self.state = FeedState.FOLLOWING
        # This is when the pipeline was last asked for the stream's events.
        self.asked_ms = 0.0
        # The owned stream, if this gateway started it. The owner can end the stream in Kafka too.
        self.owner: StreamOwner | None = None

    @property
    def has_pipeline_events(self) -> bool:
        return self.next > (1 if self.failed_here else 0)

    @property
    def is_in_lane(self) -> bool:
        """Return whether the stream's `opened` entry is known to be in its lane, or on its way there."""
        return self.has_pipeline_events or (self.owner is not None and self.owner.is_opened)

    @property
    def is_absent(self) -> bool:
        return self.state is FeedState.ABSENT

    @property
    def failed_here(self) -> bool:
        return self.state is FeedState.FAILED_HERE

    def note_request(self) -> None:
        """Note that the pipeline has been asked to send the stream's events again."""
        self.asked_ms = now_ms()
        self._expect_events()

    def _expect_events(self) -> None:
        if not self.last:
            self.state = FeedState.FOLLOWING if self.owner else FeedState.JOINED

    def give_up(self, failure: Failure) -> None:
        if self.owner:
            self.owner.give_up(failure)
        else:
            self.fail(failure)

    def on_rejected_row(self, number: int, event: Event) -> None:
        """Handle a row that `takes` rejected. Nearly always the row is a repeat."""
        self._compare_repeat(number, event)
        if event[1] == "open":
            self._expect_events()
        elif event[1] == "absent" and not self.last:
            self.state = FeedState.ABSENT
            for subscription in self.subscriptions:
                subscription.wake()
        elif self.gap and self.state is FeedState.FOLLOWING:
            self.fail(RECORDS_LOST)

    def _compare_repeat(self, number: int, event: Event) -> None:
        """End the stream if an event differs from the one that first had its number.

        That happens when Kafka has lost records, and a worker that never saw them reuses their numbers.
        """
        if self.last or event[1] == "error" or not 0 <= number < self.next:
            return
        delivered = len(self._checksums)
        first = self._checksums[number] if number < delivered else _checksum(self.arrived[number - delivered])
        if _checksum(event) != first:
            self.give_up(RECORDS_LOST)

    def fail(self, failure: Failure) -> None:
        """End the stream only for the readers at this gateway."""
        choice, kind, payload = error_event(failure, now_ms())
        if self.takes(UNNUMBERED, kind, payload):
            self.state = FeedState.FAILED_HERE
            self.arrived.append((choice, kind, payload))
            self.deliver()

    def take_all(self, events: Iterable[Event], first_number: int = 0) -> None:
        """Deliver events from the database, skipping any that the feed already has."""
        for number, (choice, kind, payload) in enumerate(events, first_number):
            # After a loss, the feed may have had more events than are left. It must still get the error.
            if self.takes(UNNUMBERED if kind == "error" else number, kind, payload):
                self.arrived.append((choice, kind, payload))
            else:
                self._compare_repeat(number, (choice, kind, payload))
        if self.arrived:
            self.deliver()

    def raise_if_failed(self) -> None:
        if self.last and self.last.is_error:
            raise ApiError.from_failure(Failure.model_validate(self.last.payload))

    def enforce_deadline(self) -> float:
        """End the stream if the pipeline has not ended it by its deadline. Return the seconds left."""
        left = (self._deadline_ms - now_ms()) / 1000 + DEADLINE_MARGIN_S
        if left <= 0:
            self.give_up(DEADLINE)
        return left

    def deliver(self) -> None:
        """Pass the new events to the readers. This runs for every frame of every stream."""
        events, self.arrived = self.arrived, []
        self._checksums.extend(map(_checksum, events))
        wanted_later = self.keeps_all
        for subscription in self.subscriptions:
            if subscription.position is None and not subscription.sink(events):
                subscription.position = self.log.end
            if subscription.position is not None:
                wanted_later = True
                subscription.wake()
            elif self.last:
                subscription.wake()
        if wanted_later:
            self.hold(self.log.add(events))

    def hold(self, size: int) -> None:
        """Count memory against the stream's API key, and end the stream if that exceeds a limit."""
        if not size:
            return
        try:
            self.memory.grow(size)
        except ApiError as error:
            # The failure is deferred, since a delivery may be in progress.
            asyncio.get_running_loop().call_soon(self.give_up, error.as_failure())


def _checksum(event: Event) -> int:
    """Return a checksum of an event's text or tool call. Other payloads, such as logprobs, cost too much."""
    choice, kind, payload = event
    content = payload if type(payload) is str else repr(payload) if kind == "call" else None
    return hash((choice, kind, content)) & 0xFFFFFFFF


class Subscription:
    """One reader's cursor in a feed. The reader gets each event once, in order."""

    __slots__ = ("_waiter", "cut_short", "feed", "position", "sink")

    def __init__(self, feed: Feed) -> None:
        self.feed = feed
        # Where the reader is in the feed's log, or None while it keeps up.
        self.position: LogPosition | None = START
        # This gets new events while the reader keeps up. It returns False when the reader falls behind.
        self.sink: Callable[[list[Event]], bool] = lambda events: False
        # The failure that ended the reader's answer, if the stream's last event does not show it.
        self.cut_short: Failure | None = None
        self._waiter: asyncio.Future[None] | None = None
        feed.subscriptions.append(self)

    @property
    def is_behind(self) -> bool:
        return self.position is not None

    @property
    def is_over(self) -> bool:
        return self.feed.last is not None and not self.is_behind

    def catch_up(self) -> list[Event]:
        """Return the next few events that the reader has missed."""
        feed, position = self.feed, self.position
        assert position is not None
        events, after = feed.log.read(position)
        self.position = None if after == feed.log.end else after
        if not feed.keeps_all:
            feed.memory.shrink(feed.log.forget(position))
        return events

    async def read_all(self, take: Callable[[list[Event]], object]) -> None:
        """Pass all events to `take` as they come, until the stream ends."""

        def sink(events: list[Event]) -> bool:
            take(events)
            return True

        self.sink = sink
        try:
            while not self.is_over:
                if self.is_behind:
                    take(self.catch_up())
                else:
                    await self.wait(self.feed.enforce_deadline())
        finally:
            self.skip_all()

    async def gather(self, choices: int) -> list[EventLog]:
        """Wait for the end, and return each choice's events. Raise `ApiError` if the stream fails."""
        logs = [EventLog() for _ in range(choices)]

        def add_by_choice(events: list[Event]) -> None:
            by_choice: defaultdict[int, list[Event]] = defaultdict(list)
            for event in events:
                choice, _, _ = event
                if choice in range(choices):
                    by_choice[choice].append(event)
            self.feed.hold(sum(logs[choice].add(own) for choice, own in by_choice.items()))

        await self.read_all(add_by_choice)
        self.feed.raise_if_failed()
        return logs

    def skip_all(self) -> None:
        """Discard all events, for a reader that only waits for the end."""
        self.position, self.sink = None, lambda events: True

    def wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def wait(self, seconds: float) -> None:
        """Wait until the reader falls behind or the stream ends, for at most `seconds`."""
        loop = asyncio.get_running_loop()
        self._waiter = loop.create_future()
        timer = loop.call_later(max(seconds, 0.001), self.wake)
        try:
            await self._waiter
        finally:
            timer.cancel()

    def close(self) -> None:
        self.feed.subscriptions.remove(self)
