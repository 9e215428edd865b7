"""Picks an engine: the conversation's own, for its prefix cache, unless that one is overloaded."""

import sys
from collections import Counter
from hashlib import blake2b

from tailrace_gateway.errors import ApiError
from tailrace_schemas.heartbeats import Heartbeat

# An engine is overloaded when it is this far ahead of the least loaded: so many choices, and such a share.
SLACK_CHOICES = 8
SLACK_SHARE = 0.25
# For an engine that names none.
USUAL_SLOTS = 64


def capacity(engine: Heartbeat) -> int:
    """An engine that names none has no limit."""
    return engine.capacity or sys.maxsize


def slots(engine: Heartbeat) -> int:
    return engine.slots or USUAL_SLOTS


class Router:
    def __init__(self, *, for_queued_work: bool = False) -> None:
        """Queued work yields to the rest, so it counts as load only for other queued work."""
        self._for_queued_work = for_queued_work
        # Our own choices on each engine: now, and when its last beat came.
        self._own: Counter[str] = Counter()
        self._own_at_beat: dict[str, int] = {}

    def on_beat(self, beat: Heartbeat) -> None:
        if beat.id in self._own:
            self._own_at_beat[beat.id] = self._own[beat.id]
        else:
            self._own_at_beat.pop(beat.id, None)

    def load(self, engine: Heartbeat) -> int:
        """Beats are a second old, so our own share is counted here."""
        streams = engine.streams if self._for_queued_work else engine.streams - engine.queued
        return max(streams - self._own_at_beat.get(engine.id, 0), 0) + self._own[engine.id]

    def free(self, engines: list[Heartbeat]) -> int:
        """How many more choices they have room for."""
        return sum(max(capacity(engine) - self.load(engine), 0) for engine in engines)

    def choose(self, engines: list[Heartbeat], conversation: bytes, choices: int) -> Heartbeat:
        """Every gateway ranks the engines alike for a conversation, so they need share no state."""
        loads = {engine.id: self.load(engine) for engine in engines}
        with_room = [
            engine
            for engine in engines
            if not loads[engine.id] or loads[engine.id] + choices <= capacity(engine)
        ]
        if not with_room:
            raise ApiError(429, "Every engine for this model is full; try again shortly.", code="overloaded")
        if self._for_queued_work:
            loads = {engine.id: loads[engine.id] - slots(engine) for engine in with_room}
        least = min(loads[engine.id] for engine in with_room)
        limit = least + max(SLACK_CHOICES, SLACK_SHARE * least)
        key = blake2b(conversation).digest()
        return max(
            (engine for engine in with_room if loads[engine.id] < limit),
            key=lambda engine: blake2b(engine.id.encode(), key=key, digest_size=8).digest(),
        )

    def count(self, engine_id: str, choices: int) -> None:
        """Negative when they end."""
        self._own[engine_id] += choices
        if self._own[engine_id] <= 0:
            del self._own[engine_id]
