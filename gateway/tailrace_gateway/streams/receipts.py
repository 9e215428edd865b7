"""Reports to the pipeline which streams ended without an error from this gateway."""

import asyncio
from collections import defaultdict

from tailrace_gateway.streams.transport import StreamTransport
from tailrace_runtime.clock import now_ms
from tailrace_schemas.records.tokens import Delivered

# Each write costs round trips to Kafka, so a busy gateway batches its receipts for this long.
INTERVAL_S = 0.5


class Receipts:
    def __init__(self, transport: StreamTransport) -> None:
        self._transport = transport
        self._by_lane: defaultdict[int, list[Delivered]] = defaultdict(list)
        self._timer: asyncio.TimerHandle | None = None

    def add(self, stream_id: str, tokens_lane: int) -> None:
        self._by_lane[tokens_lane].append(Delivered(t=now_ms(), id=stream_id))
        if self._timer is None:
            self._write()

    def _write(self) -> None:
        by_lane, self._by_lane = self._by_lane, defaultdict(list)
        for lane, receipts in by_lane.items():
            self._transport.append(lane, *receipts)
        self._timer = asyncio.get_running_loop().call_later(INTERVAL_S, self._write) if by_lane else None
