"""How many of a key's requests for a model may be with the engines. The rest wait where they are."""

import asyncio
from collections import Counter, deque
from typing import TypeAlias

from tailrace_gateway.models.loads import slots
from tailrace_gateway.streams.hub import Hub
from tailrace_schemas.heartbeats import QUEUE

# So many wait in each engine beside those that run, so that a free slot never waits for Kafka.
FEWEST_SPARE = 16
SLOTS_PER_SPARE = 4
# Requests that name no known model need no engine, since they only fail.
NO_MODEL, NO_MODEL_PLACES = "", 64
# A key's name, and a model's.
_Account: TypeAlias = tuple[str | None, str]


class Room:
    """Each key has room of its own, so that the engines get to choose among the keys."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._taken: Counter[_Account] = Counter()
        self._waiting: dict[_Account, deque[Place]] = {}

    @property
    def has_pipelines(self) -> bool:
        """One of the first release would give a waiting stream up."""
        return all(QUEUE in beat.features for beat in self._hub.roster.alive("pipeline"))

    def admit_all(self) -> None:
        """For when engines, limits or balances may have changed."""
        for account in list(self._waiting):
            self._admit(account)

    def line_up(self, place: "Place") -> None:
        self._waiting.setdefault(place.account, deque()).append(place)
        self._admit(place.account)

    def vacate(self, place: "Place") -> None:
        if place.is_taken.is_set():
            self._taken[place.account] -= 1
        elif place in self._waiting.get(place.account, ()):
            self._waiting[place.account].remove(place)
        self._admit(place.account)

    def _admit(self, account: _Account) -> None:
        if waiting := self._waiting.get(account):
            for _ in range(min(self._places(*account) - self._taken[account], len(waiting))):
                self._taken[account] += 1
                waiting.popleft().is_taken.set()
        if not waiting:
            self._waiting.pop(account, None)

    def _places(self, key_name: str | None, model: str) -> int:
        if self._hub.keyring.lacks_key(key_name):
            return 0
        if model == NO_MODEL:
            return NO_MODEL_PLACES
        hub, allowance = self._hub, self._hub.keyring.allowance(key_name)
        if allowance.tokens.seconds_until(1) or allowance.requests.seconds_until(1):
            return 0
        if not (hub.catalog.is_served(model) and hub.roster.alive("pipeline") and self.has_pipelines):
            return 0
        engines = [slots(engine) for engine in hub.roster.engines(model)]
        places = sum(count + max(count // SLOTS_PER_SPARE, FEWEST_SPARE) for count in engines)
        return min(places, allowance.limits.max_concurrent_requests or places)


class Place:
    def __init__(self, room: Room, key_name: str | None, model: str) -> None:
        self._room, self.account = room, (key_name, model)
        self.is_taken = asyncio.Event()

    async def take(self) -> None:
        """Returns at once if it is held already. In the end, `release` it, also after a cancellation."""
        if not self.is_taken.is_set():
            self._room.line_up(self)
            await self.is_taken.wait()

    def release(self) -> None:
        self._room.vacate(self)
        self.is_taken.clear()
