"""Streams that have ended, so that a late `opened` entry reopens nothing."""

from collections import OrderedDict
from collections.abc import Iterable

from tailrace_schemas.ids import stream_address

WINDOW_MS = 60_000
MOST = 50_000


class EndedStreams:
    """Remembers recent ids. Older streams are known by their age: none from before the horizon may open."""

    def __init__(self, ids: Iterable[str] = (), horizon: float = 0) -> None:
        self.ids = OrderedDict(
            (name, address.created_ms) for name in ids if (address := stream_address(name))
        )
        self.horizon = horizon

    def add(self, stream_id: str, created_ms: int, t: float) -> None:
        self.ids[stream_id] = created_ms
        while self.ids:
            oldest = next(iter(self.ids.values()))
            if len(self.ids) <= MOST and abs(t - oldest) < WINDOW_MS:
                break
            self.ids.popitem(last=False)
            # A start in the future comes from a wrong clock, and must not shut everyone out.
            if oldest <= t:
                self.horizon = max(self.horizon, oldest)
