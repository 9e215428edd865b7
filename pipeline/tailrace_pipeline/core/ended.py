"""Streams that have ended, so that a late `opened` entry reopens nothing."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping

from tailrace_schemas.ids import stream_address

WINDOW_MS = 60_000
MOST = 50_000


class EndedStreams:
    """Remembers recent ids. Older streams are known by their age: none from before the horizon may open."""

    def __init__(
        self, ids: Iterable[str] = (), horizon: float = 0, times: Mapping[str, float] | None = None
    ) -> None:
        """`times` stand in for those in the ids."""
        self.ids: OrderedDict[str, float] = OrderedDict(
            (name, (times or {}).get(name, address.created_ms))
            for name in ids
            if (address := stream_address(name))
        )
        self.horizon = horizon
        self.times = dict(times or {})

    def add_renewed(self, stream_id: str, t: float) -> None:
        """Its id says nothing of its age, so it is remembered from its end."""
        self.times[stream_id] = t
        self.add(stream_id, t, t)

    def add(self, stream_id: str, created_ms: float, t: float) -> None:
        self.ids[stream_id] = created_ms
        while self.ids:
            oldest = next(iter(self.ids.values()))
            if len(self.ids) <= MOST and abs(t - oldest) < WINDOW_MS:
                break
            forgotten, _ = self.ids.popitem(last=False)
            self.times.pop(forgotten, None)
            # A start in the future comes from a wrong clock, and must not shut everyone out.
            if oldest <= t:
                self.horizon = max(self.horizon, oldest)
