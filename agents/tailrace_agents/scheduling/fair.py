"""Decides which choices the back end runs, and which wait. The caller supplies the clock.

Interactive work goes before queued work. Within each class, the key that has had the fewest tokens for its
weight goes next, as in VTC (arXiv:2401.00588). Within a key, the lowest `priority` goes next, then the
oldest. If a choice's adapter has no slot, the choice gets the next free one, and others pass it meanwhile.
"""

import heapq
import itertools
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tailrace_agents.backends.base import RunningChoice
from tailrace_agents.scheduling.adapter_slots import AdapterSlots

# An interactive choice that has had no token after this long in the back end may be waiting for memory.
STARVATION_S = 0.25


class _PrefillLimit(NamedTuple):
    """Limits how much of one key's work may wait in the back end's own first-come, first-served queue."""

    choices: int
    prompt_tokens: int
    # This many choices go in whatever their length, so that the back end always has a prompt to prefill.
    at_least: int


_INTERACTIVE_LIMIT = _PrefillLimit(choices=64, prompt_tokens=32_768, at_least=4)
_QUEUED_LIMIT = _PrefillLimit(choices=32, prompt_tokens=16_384, at_least=2)
# A pooling choice never gets a token, so this limit bounds the back end's whole batch.
_POOLING_LIMIT = _PrefillLimit(choices=256, prompt_tokens=32_768, at_least=4)


class Decision(NamedTuple):
    pause: list[RunningChoice]
    start: list[RunningChoice]


@dataclass(slots=True)
class _Account:
    """The usage and the choices of one API key in one class."""

    # The tokens served to the key, divided by its weight.
    served: float = 0
    waiting: set[RunningChoice] = field(default_factory=set)
    # A heap of (priority, arrival, choice) for each adapter. Choices that stop waiting are dropped lazily.
    queues: dict[str | None, list[tuple[int, int, RunningChoice]]] = field(default_factory=dict)
    # Each running choice, with the position up to which it has been charged.
    running: dict[RunningChoice, int] = field(default_factory=dict)
    # The choices in the back end that had no new token when last checked, with their start times.
    fresh: dict[RunningChoice, float] = field(default_factory=dict)

    def next_waiting(self, held_adapters: Container[str | None]) -> RunningChoice | None:
        for queue in self.queues.values():
            while queue and queue[0][2] not in self.waiting:
                heapq.heappop(queue)
        heads = [queue[0] for adapter, queue in self.queues.items() if queue and adapter not in held_adapters]
        return min(heads)[2] if heads else None

    def stop_waiting(self, generation: RunningChoice) -> None:
        self.waiting.remove(generation)
        if len(queue := self.queues[generation.adapter]) > 2 * len(self.waiting):
            queue[:] = sorted(item for item in queue if item[2] in self.waiting)

    def charge(self, generation: RunningChoice) -> None:
        self.served += (generation.position - self.running[generation]) / generation.scheduling_class.weight
        self.running[generation] = generation.position

    def is_below(self, limit: _PrefillLimit) -> bool:
        if len(self.fresh) < limit.at_least:
            return True
        return len(self.fresh) < limit.choices and sum(map(_prompt_cost, self.fresh)) < limit.prompt_tokens


@dataclass(slots=True)
class _Class:
    limit: _PrefillLimit
    accounts: dict[str | None, _Account] = field(default_factory=dict)
    # The least `served` of the competing keys. An idle key is raised to this, so it saves up no credit.
    min_served: float = 0
    # The choices whose turn came when their adapter had no slot, oldest first and one for each adapter.
    passed_over: list[RunningChoice] = field(default_factory=list)

    def backlogged(self) -> list[_Account]:
        return [account for account in self.accounts.values() if account.waiting]

    def bring_up_to_date(self) -> None:
        is_contested = len(self.backlogged()) > 1
        for account in self.accounts.values():
            account.fresh = {one: t for one, t in account.fresh.items() if one.position == len(one.generated)}
            if is_contested and account.waiting:
                for generation in account.running:
                    account.charge(generation)


class FairScheduler:
    def __init__(
        self,
        slots: int | None,
        can_pause: Callable[[RunningChoice], bool],
        *,
        pools: bool = False,
        adapter_slots: Callable[[], int | None],
    ) -> None:
        self._slots, self._can_pause = slots, can_pause
        self._adapters = AdapterSlots(adapter_slots)
        self._interactive = _Class(_POOLING_LIMIT if pools else _INTERACTIVE_LIMIT)
        self._queued = _Class(_POOLING_LIMIT if pools else _QUEUED_LIMIT)
        self._arrivals = itertools.count()
        # The queued choices in the back end, oldest first, and the subset that could not resume exactly.
        self._yielding: dict[RunningChoice, None] = {}
        self._unpausable: set[RunningChoice] = set()
        self._preempted_at = float("-inf")
        self.running = self.waiting = self.queued = 0

    @property
    def needs_clock(self) -> bool:
        """Whether a first token or elapsed time, and not only a choice's end, could change the decision."""
        if self._slots is None:
            return False
        is_starting = any(account.fresh for account in self._interactive.accounts.values())
        return bool(self.waiting and self.running < self._slots) or bool(is_starting and self._yielding)

    def add(self, generation: RunningChoice) -> None:
        account = self._open_account(generation)
        account.waiting.add(generation)
        # A choice that was paused, or has moved here, goes before its key's choices that have not begun.
        arrival = -1 - next(self._arrivals) if generation.position else next(self._arrivals)
        queue = account.queues.setdefault(generation.adapter, [])
        heapq.heappush(queue, (generation.job.priority, arrival, generation))
        self.waiting += 1

    def add_running(self, generation: RunningChoice) -> None:
        """Add a choice that runs at once, such as one that takes over the slot of a choice just removed."""
        self._run(self._open_account(generation), generation, None)

    def remove(self, generation: RunningChoice) -> None:
        group, key_name = self._class_of(generation), generation.scheduling_class.key_name
        if not (account := group.accounts.get(key_name)):
            return
        if generation in account.running:
            account.charge(generation)
            del account.running[generation]
            account.fresh.pop(generation, None)
            self._yielding.pop(generation, None)
            self._unpausable.discard(generation)
            self._adapters.remove(generation)
            self.running -= 1
        elif generation in account.waiting:
            self._stop_waiting(group, account, generation)
        else:
            return
        if generation.scheduling_class.is_queued:
            self.queued -= 1
        if not (account.running or account.waiting):
            del group.accounts[key_name]

    def decide(self, now: float) -> Decision:
        """Decide what to start and pause. Started choices count as running, and paused ones are removed."""
        decision = Decision([], [])
        for group in (self._interactive, self._queued):
            group.bring_up_to_date()
        while self._interactive.backlogged() and (not self._is_full or any(self._pausable())):
            generation = self._next_choice(self._interactive, now)
            if self._free_adapter_slots(decision):
                continue
            if generation is None:
                break
            if self._is_full:
                self._pause_one(decision)
            self._start(generation, now, decision)
        if self._is_starved(now):
            self._preempt(now, decision)
        elif not self._interactive.backlogged():
            while not self._is_full and (generation := self._next_choice(self._queued, now)):
                self._start(generation, now, decision)
        return decision

    @property
    def _is_full(self) -> bool:
        return self._slots is not None and self.running >= self._slots

    def _class_of(self, generation: RunningChoice) -> _Class:
        return self._queued if generation.scheduling_class.is_queued else self._interactive

    def _open_account(self, generation: RunningChoice) -> _Account:
        group = self._class_of(generation)
        account = group.accounts.setdefault(generation.scheduling_class.key_name, _Account())
        if not account.waiting:
            account.served = max(account.served, group.min_served)
        if generation.scheduling_class.is_queued:
            self.queued += 1
        return account

    def _next_choice(self, group: _Class, now: float) -> RunningChoice | None:
        for generation in group.passed_over:
            if self._adapters.has_room_for(generation.adapter):
                return generation
        while True:
            held = {one.adapter for one in group.passed_over}
            held.update(self._adapters.to_drain(len(group.passed_over), now))
            eligible = [
                (account.served, first)
                for account in group.backlogged()
                if (first := account.next_waiting(held)) and self._may_start(group, account, first)
            ]
            if not eligible:
                return None
            _, generation = min(eligible, key=lambda pair: pair[0])
            if self._adapters.has_room_for(generation.adapter):
                return generation
            group.passed_over.append(generation)

    def _may_start(self, group: _Class, account: _Account, generation: RunningChoice) -> bool:
        if self._slots is None:
            return True
        if group is self._queued and not self._can_pause(generation):
            most_unpausable = max(self._slots * 3 // 4, 1)
            if len(self._unpausable) >= most_unpausable:
                return False
        return account.is_below(group.limit)

    def _stop_waiting(self, group: _Class, account: _Account, generation: RunningChoice) -> None:
        account.stop_waiting(generation)
        self.waiting -= 1
        if generation in group.passed_over:
            group.passed_over.remove(generation)

    def _start(self, generation: RunningChoice, now: float, decision: Decision) -> None:
        group = self._class_of(generation)
        account = group.accounts[generation.scheduling_class.key_name]
        self._stop_waiting(group, account, generation)
        group.min_served = max(group.min_served, min(one.served for one in (account, *group.backlogged())))
        if not generation.position:
            account.served += _prompt_cost(generation) / generation.scheduling_class.weight
        if self._slots is not None:
            account.fresh[generation] = now
        self._run(account, generation, now)
        decision.start.append(generation)

    def _run(self, account: _Account, generation: RunningChoice, now: float | None) -> None:
        self._adapters.add(generation, now)
        account.running[generation] = generation.position
        self.running += 1
        if generation.scheduling_class.is_queued:
            self._yielding[generation] = None
            if not self._can_pause(generation):
                self._unpausable.add(generation)

    def _pausable(self) -> Iterator[RunningChoice]:
        """Return the choices that can be paused, newest first, since those have the least to recompute."""
        return (one for one in reversed(self._yielding) if not one.position or one not in self._unpausable)

    def _pause(self, generations: list[RunningChoice], decision: Decision) -> None:
        for generation in generations:
            self.remove(generation)
            decision.pause.append(generation)

    def _pause_one(self, decision: Decision) -> None:
        self._pause(list(itertools.islice(self._pausable(), 1)), decision)

    def _free_adapter_slots(self, decision: Decision) -> bool:
        """Pause queued work that keeps an interactive choice's adapter out, and return whether any was."""
        adapters = self._adapters.to_preempt(len(self._interactive.passed_over))
        in_the_way = [one for one in self._pausable() if one.adapter in adapters] if adapters else []
        self._pause(in_the_way, decision)
        return bool(in_the_way)

    def _is_starved(self, now: float) -> bool:
        accounts = self._interactive.accounts.values()
        return any(now - since >= STARVATION_S for account in accounts for since in account.fresh.values())

    def _preempt(self, now: float, decision: Decision) -> None:
        """Relieve a starved choice: pause the queued choices that have no new token, and one that runs."""
        if now - self._preempted_at < STARVATION_S:
            return
        self._preempted_at = now
        self._pause([one for one in self._pausable() if one.position == len(one.generated)], decision)
        self._pause_one(decision)


def _prompt_cost(generation: RunningChoice) -> int:
    """Return the prompt's length for its first choice and 0 for the others, so a prompt counts once."""
    return 0 if generation.choice % generation.job.n else len(generation.prompt)
