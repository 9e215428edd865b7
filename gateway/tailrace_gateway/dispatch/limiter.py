"""Limits how many of a key's requests for a model are at the engines. The rest wait in their source."""

import asyncio
from collections import Counter, defaultdict, deque
from typing import TypeAlias

from tailrace_gateway.limits.keys import Keyring
from tailrace_gateway.routing.catalog import ModelCatalog
from tailrace_gateway.routing.loads import slots
from tailrace_gateway.teams.directory import Directory
from tailrace_runtime.membership.roster import Roster

# Some spare requests wait in each engine beside the running ones, so that a free slot never waits for Kafka.
MIN_SPARE = 16
SLOTS_PER_SPARE = 4
# Requests that name no known model need no engine, since they only fail.
NO_MODEL, NO_MODEL_PERMITS = "", 64
# An account is a key name and a model name.
_Account: TypeAlias = tuple[str | None, str]


def per_key(count: int) -> defaultdict[str | None, asyncio.Semaphore]:
    return defaultdict(lambda: asyncio.Semaphore(count))


class DispatchLimiter:
    """Each key has its own permits, so that the engines' schedulers can choose among the keys."""

    def __init__(self, keyring: Keyring, directory: Directory, catalog: ModelCatalog, roster: Roster) -> None:
        self._keyring, self._directory, self._catalog, self._roster = keyring, directory, catalog, roster
        self._taken: Counter[_Account] = Counter()
        self._waiting: dict[_Account, deque[Permit]] = {}

    def is_paused(self, key_name: str | None) -> bool:
        return self._keyring.lacks_key(key_name) or self._directory.is_spent(key_name)

    def admit_all(self) -> None:
        """Grant any permits that have become available. Call this when engines, limits or balances change."""
        for account in list(self._waiting):
            self._admit(account)

    def enqueue(self, permit: "Permit") -> None:
        self._waiting.setdefault(permit.account, deque()).append(permit)
        self._admit(permit.account)

    def release(self, permit: "Permit") -> None:
        if permit.is_taken.is_set():
            self._taken[permit.account] -= 1
        elif permit in self._waiting.get(permit.account, ()):
            self._waiting[permit.account].remove(permit)
        self._admit(permit.account)

    def _admit(self, account: _Account) -> None:
        if waiting := self._waiting.get(account):
            for _ in range(min(self._permits(*account) - self._taken[account], len(waiting))):
                self._taken[account] += 1
                waiting.popleft().is_taken.set()
        if not waiting:
            self._waiting.pop(account, None)

    def _permits(self, key_name: str | None, model: str) -> int:
        if self.is_paused(key_name):
            return 0
        if model == NO_MODEL:
            return NO_MODEL_PERMITS
        allowance = self._keyring.allowance(key_name)
        if allowance.tokens.seconds_until(1) or allowance.requests.seconds_until(1):
            return 0
        if not (self._catalog.is_served(model) and self._roster.alive("pipeline")):
            return 0
        engines = [slots(engine) for engine in self._catalog.engines(model)]
        permits = sum(count + max(count // SLOTS_PER_SPARE, MIN_SPARE) for count in engines)
        return min(permits, allowance.limits.max_concurrent_requests or permits)


class Permit:
    def __init__(self, limiter: DispatchLimiter, key_name: str | None, model: str) -> None:
        self._limiter, self.account = limiter, (key_name, model)
        self.is_taken = asyncio.Event()

    async def take(self) -> None:
        """Wait for the permit, unless it is held already. Always `release` it, even after a cancellation."""
        if not self.is_taken.is_set():
            self._limiter.enqueue(self)
            await self.is_taken.wait()

    def release(self) -> None:
        self._limiter.release(self)
        self.is_taken.clear()
