"""How many choices each engine has, and room for."""

import sys
from collections import Counter

from tailrace_schemas.records.heartbeats import Heartbeat

# For an engine that names none.
USUAL_SLOTS = 64


def capacity(engine: Heartbeat) -> int:
    """An engine that names none has no limit."""
    return engine.capacity or sys.maxsize


def slots(engine: Heartbeat) -> int:
    return engine.slots or USUAL_SLOTS


class Loads:
    def __init__(self, *, for_queued_work: bool = False) -> None:
        """Queued work yields to the rest, so it counts as load only for other queued work."""
        self.for_queued_work = for_queued_work
        # Our own choices on each engine: now, and when its last beat came.
        self._own: Counter[str] = Counter()
        self._own_at_beat: dict[str, int] = {}

    def on_heartbeat(self, beat: Heartbeat) -> None:
        if beat.id in self._own:
            self._own_at_beat[beat.id] = self._own[beat.id]
        else:
            self._own_at_beat.pop(beat.id, None)

    def of(self, engine: Heartbeat) -> int:
        """Beats are a second old, so our own share is counted here."""
        streams = engine.streams if self.for_queued_work else engine.streams - engine.queued
        return max(streams - self._own_at_beat.get(engine.id, 0), 0) + self._own[engine.id]

    def free(self, engines: list[Heartbeat]) -> int:
        """How many more choices they have room for."""
        return sum(max(capacity(engine) - self.of(engine), 0) for engine in engines)

    def count(self, engine_id: str, choices: int) -> None:
        """Negative when they end."""
        self._own[engine_id] += choices
        if self._own[engine_id] <= 0:
            del self._own[engine_id]
