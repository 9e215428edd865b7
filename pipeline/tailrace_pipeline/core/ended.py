"""Tracks the streams that have ended, so that a late `opened` entry cannot reopen one."""

import heapq
from collections.abc import Iterable, Mapping

from tailrace_schemas.records.ids import stream_address

WINDOW_MS = 60_000
MAX_IDS = 50_000


class EndedStreams:
    """Remembers recent ids. Older ids are refused by age: no stream from before the horizon may open.

    A horizon in the future would refuse every new stream. So the horizon moves only to a time that both a
    gateway and an engine have reached, and a single wrong clock cannot move it into the future.
    """

    def __init__(
        self, ids: Iterable[str] = (), horizon: float = 0, times: Mapping[str, float] | None = None
    ) -> None:
        """Restore the ids. A time in `times` overrides the creation time that is encoded in the id."""
        self.horizon = horizon
        self.times = dict(times or {})
        self.ids = {
            name: self.times.get(name, address.created_ms)
            for name in ids
            if (address := stream_address(name))
        }
        self._oldest_first = sorted((t, name) for name, t in self.ids.items())

    def add(self, stream_id: str, t: float, agreed_ms: float, *, is_renewed: bool) -> None:
        """Remember a stream under the time `t`. `agreed_ms` is a time that two clocks have reached."""
        if is_renewed:
            self.times[stream_id] = t
        self.ids[stream_id] = t
        heapq.heappush(self._oldest_first, (t, stream_id))
        while self.ids and (len(self.ids) > MAX_IDS or self._oldest_first[0][0] <= agreed_ms - WINDOW_MS):
            oldest, forgotten = heapq.heappop(self._oldest_first)
            del self.ids[forgotten]
            self.times.pop(forgotten, None)
            self.horizon = max(self.horizon, min(oldest, agreed_ms))
