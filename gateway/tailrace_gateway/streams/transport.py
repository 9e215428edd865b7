"""A gateway's Kafka reader and writers, which all its streams share."""

from dataclasses import dataclass

from tailrace_gateway.limits.allowance import Allowance
from tailrace_gateway.limits.pools import HELD_PER_FREE, is_fair
from tailrace_gateway.routing.loads import Loads
from tailrace_gateway.streams.feed import Feed
from tailrace_gateway.streams.inbox import Inbox
from tailrace_runtime.clock import now_ms
from tailrace_runtime.encoding.records import encode
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.kafka.writer import Writer
from tailrace_runtime.service.settings import StreamSettings
from tailrace_schemas.records.tokens import Entry, Watched

LARGE_RECORD_BYTES = 256 << 10
# A stream gets this long to start, on top of the time that finding another engine may take.
START_MARGIN_S = 20


@dataclass(frozen=True)
class StreamTransport:
    settings: StreamSettings
    inbox: Inbox
    loads: Loads
    writer: Writer
    # Large records have their own writer, so that they do not delay small ones.
    bulk_writer: Writer

    @property
    def backlog(self) -> int:
        return self.writer.backlog + self.bulk_writer.backlog

    @property
    def start_wait_s(self) -> float:
        """The time after which a request that has not started fails."""
        return self.settings.heartbeat_timeout + self.settings.engine_wait + START_MARGIN_S

    def writer_for(self, size: int, allowance: Allowance) -> Writer | None:
        """Return the writer for a record, or None if too much is unsent, in total or for this key."""
        bound, is_large = self.settings.max_unsent_bytes, size > LARGE_RECORD_BYTES
        waiting = self.backlog
        if not is_large:
            # A backlog of large records never blocks small ones.
            max_bulk = bound * HELD_PER_FREE // (HELD_PER_FREE + 1)
            waiting = self.writer.backlog + min(self.bulk_writer.backlog, max_bulk)
        free = bound - waiting - size
        # A record that exceeds the bound by itself may still go when nothing else waits.
        if waiting and free < 0:
            return None
        unsent = allowance.unsent_bytes
        if allowance.has_several_keys and unsent and not is_fair(unsent + size, free):
            return None
        return self.bulk_writer if is_large else self.writer

    def append(self, tokens_lane: int, *entries: Entry) -> None:
        self.writer.add_to_frame(Topic.TOKENS, tokens_lane, encode([entry.model_dump() for entry in entries]))

    def request_events(self, feed: Feed) -> None:
        """Ask the pipeline to resend a stored stream's events, or to answer that the stream is not open."""
        feed.note_request()
        self.append(feed.address.tokens_lane, Watched(t=now_ms(), id=feed.id, lane=self.inbox.lane))
