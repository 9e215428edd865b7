"""Streams that have ended, so that a late `opened` entry reopens nothing."""

import heapq
from collections.abc import Iterable, Mapping

from tailrace_schemas.records.ids import stream_address

WINDOW_MS = 60_000
MOST = 50_000


class EndedStreams:
    """Remembers recent ids. Older streams are known by their age: none from before the horizon may open.

    A horizon in the future would refuse every new stream. So it moves only to a time that a gateway and an
    engine have both reached, and no single wrong clock can put it there.
    """

    def __init__(
        self, ids: Iterable[str] = (), horizon: float = 0, times: Mapping[str, float] | None = None
    ) -> None:
        """`times` stand in for those in the ids."""
        self.horizon = horizon
        self.times = dict(times or {})
        self.ids = {
            name: self.times.get(name, address.created_ms)
            for name in ids
            if (address := stream_address(name))
        }
        self._oldest_first = sorted((t, name) for name, t in self.ids.items())

    def add(self, stream_id: str, t: float, agreed_ms: float, *, is_renewed: bool) -> None:
        """Remember a stream from the time `t`. Two clocks have reached `agreed_ms`."""
        if is_renewed:
            self.times[stream_id] = t
        self.ids[stream_id] = t
        heapq.heappush(self._oldest_first, (t, stream_id))
        while self.ids and (len(self.ids) > MOST or self._oldest_first[0][0] <= agreed_ms - WINDOW_MS):
            oldest, forgotten = heapq.heappop(self._oldest_first)
            del self.ids[forgotten]
            self.times.pop(forgotten, None)
            self.horizon = max(self.horizon, min(oldest, agreed_ms))
