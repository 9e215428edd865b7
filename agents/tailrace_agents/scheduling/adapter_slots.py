"""Rotates LoRA adapters through a batch that has room for only some of them.

vLLM passes over a request whose adapter has no slot, for as long as the running adapters get new requests.
So the agent holds those new requests back until an adapter has finished its work and freed its slot.
"""

from collections.abc import Callable

from tailrace_agents.backends.base import RunningChoice

# An adapter that has got a slot may start choices for at least this long, so that its batch fills.
LEAST_TURN_S = 2.0


class AdapterSlots:
    def __init__(self, limit: Callable[[], int | None]) -> None:
        self._limit = limit
        # The running choices of each adapter that has a slot.
        self._running: dict[str, set[RunningChoice]] = {}
        self._got_slot_at: dict[str, float] = {}

    def add(self, generation: RunningChoice, now: float | None) -> None:
        """Give the choice's adapter a slot. `now` is None if the choice has not waited for a turn."""
        if (adapter := generation.adapter) is None:
            return
        if now is not None and adapter not in self._running:
            self._got_slot_at[adapter] = now
        # An isolated stream may be the first that its adapter runs here.
        self._got_slot_at.setdefault(adapter, float("-inf"))
        self._running.setdefault(adapter, set()).add(generation)

    def remove(self, generation: RunningChoice) -> None:
        if (adapter := generation.adapter) is None:
            return
        self._running[adapter].remove(generation)
        if not self._running[adapter]:
            del self._running[adapter]

    def has_room_for(self, adapter: str | None) -> bool:
        limit = self._limit()
        return adapter is None or adapter in self._running or limit is None or len(self._running) < limit

    def to_drain(self, wanted: int, now: float) -> list[str]:
        """Return the adapters that must start no more choices, so that `wanted` other adapters get a slot."""
        return [one for one in self._next_to_evict(wanted) if now - self._got_slot_at[one] >= LEAST_TURN_S]

    def to_preempt(self, wanted: int) -> list[str]:
        """Return the adapters that run only queued work, and must yield to `wanted` interactive adapters."""
        return [one for one in self._next_to_evict(wanted) if not self._is_interactive(one)]

    def _next_to_evict(self, wanted: int) -> list[str]:
        limit = self._limit()
        if limit is None or (excess := len(self._running) + wanted - limit) <= 0:
            return []
        ranked = sorted(self._running, key=lambda one: (self._is_interactive(one), self._got_slot_at[one]))
        return ranked[:excess]

    def _is_interactive(self, adapter: str) -> bool:
        return not all(generation.scheduling_class.is_queued for generation in self._running[adapter])
