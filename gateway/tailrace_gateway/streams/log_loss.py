"""Ends the streams whose records Kafka has lost.

A pipeline worker does that for the streams that it has in memory. But it may have died with the log, or the
loss may be in `clean`, so a gateway monitors its own streams too.
"""

import asyncio
import contextlib

from tailrace_gateway.streams.feed import Feed
from tailrace_gateway.streams.transport import StreamTransport
from tailrace_runtime.errors import UserError
from tailrace_runtime.kafka.bookmarks import CHECK_INTERVAL_S, LossCheck
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.topics import Topic
from tailrace_schemas.records.tokens import RECORDS_LOST

# The gateway waits this long for the pipeline's own error, which has the true usage, or for a new event.
GRACE_S = 10


class LogLossMonitor:
    def __init__(self, cluster: Cluster, transport: StreamTransport) -> None:
        self._cluster, self._transport, self._inbox = cluster, transport, transport.inbox
        self._checks: dict[int, LossCheck] = {}

    def on_clean_lost(self) -> None:
        """Check every stream. Event numbers reveal a gap, but a stream that lost its end only goes quiet."""
        for feed in self._inbox.feeds.values():
            self._suspect(feed)

    async def watch_tokens(self) -> None:
        while True:
            await asyncio.sleep(CHECK_INTERVAL_S)
            lanes = {feed.address.tokens_lane for feed in self._inbox.feeds.values()}
            self._checks = {
                lane: self._checks.get(lane) or LossCheck(self._cluster, Topic.TOKENS, lane) for lane in lanes
            }
            await asyncio.gather(*(self._check(lane, check) for lane, check in self._checks.items()))

    async def probe_quiet_streams(self) -> None:
        """Ask the pipeline about quiet streams, since Kafka may have lost an end before anyone read it."""
        before: dict[Feed, int] = {}
        absent: set[Feed] = set()
        while True:
            await asyncio.sleep(GRACE_S)
            feeds = [feed for feed in self._inbox.feeds.values() if feed.is_in_lane and not feed.last]
            quiet = [feed for feed in feeds if before.get(feed) == feed.next]
            # A worker may answer `absent` just before it dies with the stream's end unwritten, so ask twice.
            absent_before, absent = absent, {feed for feed in quiet if feed.is_absent}
            for feed in quiet:
                if feed in absent and feed in absent_before:
                    feed.give_up(RECORDS_LOST)
                else:
                    self._transport.request_events(feed)
            before = {feed: feed.next for feed in feeds}

    async def _check(self, lane: int, check: LossCheck) -> None:
        # An unreachable lane must not delay the next check of the other lanes.
        with contextlib.suppress(TimeoutError, UserError):
            async with asyncio.timeout(CHECK_INTERVAL_S):
                lost = await check.find_loss(await check.bookmark_before())
            if lost:
                self._on_tokens_lost(lane, lost.timestamp)

    def _on_tokens_lost(self, lane: int, lost_record_ms: int) -> None:
        for feed in self._inbox.feeds.values():
            if feed.address.tokens_lane != lane:
                continue
            if feed.address.created_ms <= lost_record_ms and feed.next:
                # An engine may generate the lost part again, differently.
                feed.trusts_numbers = False
            self._suspect(feed)

    def _suspect(self, feed: Feed) -> None:
        next_before = feed.next

        def fail_if_stalled() -> None:
            if feed.next == next_before and not feed.last and self._inbox.feeds.get(feed.id) is feed:
                feed.give_up(RECORDS_LOST)

        asyncio.get_running_loop().call_later(GRACE_S, fail_if_stalled)
