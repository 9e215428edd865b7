"""How many choices each engine is running, and how many more it can take."""

import sys
from collections import Counter

from tailrace_schemas.records.heartbeats import Heartbeat

# This is assumed for an engine that does not report its slots.
USUAL_SLOTS = 64


def capacity(engine: Heartbeat) -> int:
    """Return an engine's capacity, which is unlimited if it reports none."""
    return engine.capacity or sys.maxsize


def slots(engine: Heartbeat) -> int:
    return engine.slots or USUAL_SLOTS


class Loads:
    def __init__(self, *, for_queued_work: bool = False) -> None:
        """Queued work yields to the rest, so it counts as load only for other queued work."""
        self.for_queued_work = for_queued_work
        # This process's choices on each engine: at present, and when the engine's last heartbeat arrived.
        self._own: Counter[str] = Counter()
        self._own_at_beat: dict[str, int] = {}

    def on_heartbeat(self, beat: Heartbeat) -> None:
        if beat.id in self._own:
            self._own_at_beat[beat.id] = self._own[beat.id]
        else:
            self._own_at_beat.pop(beat.id, None)

    def of(self, engine: Heartbeat) -> int:
        """Return an engine's load. Heartbeats lag by a second, so this process counts its own share."""
        streams = engine.streams if self.for_queued_work else engine.streams - engine.queued
        return max(streams - self._own_at_beat.get(engine.id, 0), 0) + self._own[engine.id]

    def free(self, engines: list[Heartbeat]) -> int:
        """Return how many more choices the engines can take."""
        return sum(max(capacity(engine) - self.of(engine), 0) for engine in engines)

    def count(self, engine_id: str, choices: int) -> None:
        """Add to this process's choices on an engine. `choices` is negative when they end."""
        self._own[engine_id] += choices
        if self._own[engine_id] <= 0:
            del self._own[engine_id]
