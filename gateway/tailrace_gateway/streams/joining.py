"""Joins running streams that any process has started."""

import asyncio
import contextlib
from collections.abc import Iterator

from tailrace_gateway.limits.keys import Keyring
from tailrace_gateway.limits.pools import Hold
from tailrace_gateway.streams.feed import Feed, FeedState, Subscription
from tailrace_gateway.streams.transport import StreamTransport
from tailrace_runtime.clock import now_ms
from tailrace_schemas.records.results import Start

# Each join makes the pipeline resend the whole stream. So a feed lingers for a reader who reconnects, and
# readers who join together share one request.
LINGER_S = 10
ASK_AGAIN_S = 1
POLL_INTERVAL_S = 0.25


class Joiner:
    def __init__(self, transport: StreamTransport, keyring: Keyring) -> None:
        self._transport, self._keyring = transport, keyring

    def new_feed(self, start: Start, stream_id: str | None = None) -> Feed:
        memory = Hold(self._keyring.allowance(start.key_name).memory)
        return Feed(stream_id or start.head.id, start.deadline, memory, keeps_all=True)

    @contextlib.contextmanager
    def join(self, start: Start, turn_id: str | None = None) -> Iterator[Subscription]:
        """Subscribe to a stored stream, or to a turn of a run, from its first event."""
        inbox = self._transport.inbox
        if (feed := inbox.feeds.get(turn_id or start.head.id)) is None:
            feed = self.new_feed(start, turn_id)
            feed.state = FeedState.JOINED
        inbox.use(feed)
        is_joined = feed.state is not FeedState.FOLLOWING
        if is_joined and not feed.next and now_ms() - feed.asked_ms > ASK_AGAIN_S * 1000:
            self._transport.request_events(feed)
        try:
            with contextlib.closing(Subscription(feed)) as subscription:
                yield subscription
        finally:
            if is_joined and feed.next and not feed.last:
                asyncio.get_running_loop().call_later(LINGER_S, inbox.release, feed)
            else:
                inbox.release(feed)
