"""Reads a run that any process holds.

A run's events are those of its saved steps, in order. A turn's step begins with the text that `Relay` takes
from the turn's stream. So readers can have that text before the step is saved, under the same numbers.
"""

import asyncio
import contextlib
from collections.abc import Iterable
from itertools import takewhile

from tailrace_gateway.errors import ApiError
from tailrace_gateway.storage import runs
from tailrace_gateway.storage.stream_store import StreamStore
from tailrace_gateway.streams.feed import Feed
from tailrace_gateway.streams.joining import LINGER_S, POLL_INTERVAL_S, Joiner
from tailrace_runtime.encoding.runs import decode_runs, events_of
from tailrace_schemas.records.clean import BY_CLIENT, Event, cancellation
from tailrace_schemas.records.results import Start

TEXT_KINDS = ("text", "reasoning", "logprobs")


def text_before_calls(events: Iterable[Event]) -> list[Event]:
    """Return what readers get of a turn at once. Only its end decides what becomes of its calls."""
    return [event for event in takewhile(lambda one: one[1] != "call", events) if event[1] in TEXT_KINDS]


def saved_events(encoded: bytes) -> list[Event]:
    return [event for run in decode_runs(encoded) for event in events_of(run)]


class Relay:
    """Passes a turn's text on to its run's feed."""

    def __init__(self, feed: Feed, first_number: int) -> None:
        self._feed, self._number, self._has_called = feed, first_number, False

    def take(self, events: list[Event]) -> None:
        if not self._has_called:
            self._feed.take_all(text := text_before_calls(events), self._number)
            self._number += len(text)
            self._has_called = any(kind == "call" for _, kind, _ in events)


class RunReader:
    def __init__(self, store: StreamStore, joiner: Joiner) -> None:
        self._store, self._joiner = store, joiner

    async def fill(self, feed: Feed, start: Start) -> None:
        """Give the feed the run's events that it lacks, for as long as it has readers."""
        database, run_id = self._store.database, start.head.id
        steps_read = events_read = 0
        while feed.subscriptions and not feed.last:
            with contextlib.suppress(ApiError):
                steps = await database.read(runs.read_steps, run_id, steps_read)
                if not steps and not await database.read(runs.exists, run_id):
                    await self._take_result(feed, start)
                for step in steps:
                    if step.events is not None:
                        feed.take_all(events := saved_events(step.events), events_read)
                        steps_read, events_read = steps_read + 1, events_read + len(events)
                    elif step.is_shown:
                        await self._relay(start, step, Relay(feed, events_read))
            await asyncio.sleep(POLL_INTERVAL_S)

    async def _take_result(self, feed: Feed, start: Start) -> None:
        stored = await self._store.get(start.head.id, start.key_name, lambda size: None)
        if stored and stored.events:
            feed.take_all(stored.events)
        else:
            feed.fail(cancellation(BY_CLIENT))

    async def _relay(self, start: Start, step: runs.Step, relay: Relay) -> None:
        """Relay a turn until it ends, turns out not to be open, or has been quiet for a while."""
        with self._joiner.join(start, step.stream_id) as subscription:
            turn = subscription.feed
            while True:
                while subscription.is_behind:
                    relay.take(subscription.catch_up())
                    await asyncio.sleep(0)
                if turn.last or turn.is_absent:
                    return
                await subscription.wait(LINGER_S)
                if not subscription.is_behind:
                    return
