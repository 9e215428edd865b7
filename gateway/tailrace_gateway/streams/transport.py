"""A gateway's ways to and from Kafka, which all its streams share."""

from dataclasses import dataclass

from tailrace_gateway.limits.allowance import USUAL_MAX_BODY_BYTES, Allowance
from tailrace_gateway.limits.pools import HELD_PER_FREE, is_fair
from tailrace_gateway.routing.loads import Loads
from tailrace_gateway.streams.inbox import Inbox
from tailrace_runtime.encoding.records import encode
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.kafka.writer import Writer
from tailrace_runtime.service.settings import StreamSettings
from tailrace_schemas.records.tokens import Entry

LARGE_RECORD_BYTES = 256 << 10
# On top of the time that finding another engine may take.
START_MARGIN_S = 20


@dataclass(frozen=True)
class StreamTransport:
    settings: StreamSettings
    inbox: Inbox
    loads: Loads
    writer: Writer
    # For large records, which would hold the others up.
    bulk_writer: Writer

    @property
    def backlog(self) -> int:
        return self.writer.backlog + self.bulk_writer.backlog

    @property
    def start_wait_s(self) -> float:
        """After which a request that has not started fails."""
        return self.settings.heartbeat_timeout + self.settings.engine_wait + START_MARGIN_S

    @property
    def max_start_bytes(self) -> int:
        return 2 * max(self.settings.max_body_bytes, USUAL_MAX_BODY_BYTES)

    def writer_for(self, size: int, allowance: Allowance) -> Writer | None:
        """None if too much is waiting to be written, in all or for this key."""
        bound, is_large = self.settings.max_unsent_bytes, size > LARGE_RECORD_BYTES
        waiting = self.backlog
        if not is_large:
            # Large records never shut small ones out.
            most_bulk = bound * HELD_PER_FREE // (HELD_PER_FREE + 1)
            waiting = self.writer.backlog + min(self.bulk_writer.backlog, most_bulk)
        free = bound - waiting - size
        # A record that exceeds the bound by itself may still go when nothing else waits.
        if waiting and free < 0:
            return None
        if (
            allowance.has_several_keys
            and allowance.unsent_bytes
            and not is_fair(allowance.unsent_bytes + size, free)
        ):
            return None
        return self.bulk_writer if is_large else self.writer

    def append(self, tokens_lane: int, *entries: Entry) -> None:
        self.writer.add_to_frame(Topic.TOKENS, tokens_lane, encode([entry.model_dump() for entry in entries]))
