"""Reads this gateway's `clean` lane, and hands each event to its stream's feed."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from tailrace_gateway.streams.feed import Feed
from tailrace_runtime.encoding.records import BadRecord, decode_frame
from tailrace_runtime.kafka.chunks import WholeRecord
from tailrace_runtime.kafka.dead_letters import send_to_dead_letters
from tailrace_runtime.kafka.follower import Follower
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.kafka.writer import Writer


class Inbox:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        # A stream has one feed, however many readers it has.
        self.feeds: dict[str, Feed] = {}
        self._users: Counter[str] = Counter()
        self.lane = 0
        # This gets the stream, the choice and the payload when a worker asks for a classifier's verdict.
        self.on_ask: Callable[[str, int, Any], None] = lambda *_: None

    def use(self, feed: Feed) -> None:
        """Send the feed its stream's events until every `use` has been matched by a `release`."""
        self.feeds[feed.id] = feed
        self._users[feed.id] += 1

    def release(self, feed: Feed) -> None:
        self._users[feed.id] -= 1
        if not self._users[feed.id]:
            del self._users[feed.id], self.feeds[feed.id]
            feed.memory.release()

    async def run(self, follower: Follower) -> None:
        async for records in follower.fetched():
            self.take(records)

    def take(self, records: Iterable[WholeRecord]) -> None:
        touched: list[Feed] = []
        for record in records:
            try:
                self._route_rows(decode_frame(record.value, "events"), touched)
            except BadRecord as error:
                send_to_dead_letters(self._writer, Topic.CLEAN, self.lane, record, error)
        # However many frames came, each socket is written once.
        for feed in touched:
            feed.deliver()

    def _route_rows(self, rows: list[Any], touched: list[Feed]) -> None:
        """Add the rows to their feeds. For speed they are indexed: id, number, choice, kind, payload."""
        find, problem = self.feeds.get, None
        for row in rows:
            try:
                if (feed := find(row[0])) is None or not feed.takes(row[1], row[3], row[4]):
                    if row[3] == "ask":
                        self.on_ask(row[0], row[2], row[4])
                    elif feed:
                        feed.on_rejected_row(row[1], (row[2], row[3], row[4]))
                    continue
                if not feed.arrived:
                    touched.append(feed)
                feed.arrived.append((row[2], row[3], row[4]))
            except (LookupError, TypeError) as error:
                problem = error
        if problem:
            raise BadRecord(f"not an event: {problem!r}")
