"""Decides which choices the back end runs, and which wait. The caller supplies the clock.

Interactive work goes before queued work. Within each class, the key that has had the fewest tokens for its
weight goes next, as in VTC (arXiv:2401.00588). Within a key, the lowest `priority` does, and then the oldest.
A choice whose adapter has no slot when its turn comes takes the next one that is freed, and others pass it.
"""

import heapq
import itertools
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tailrace_agents.backends.base import RunningChoice
from tailrace_agents.scheduling.adapter_slots import AdapterSlots

# An interactive choice that the back end has had for this long, with no token, may lack memory.
PATIENCE_S = 0.25


class _Lead(NamedTuple):
    """How much of one key's work may wait in the back end, whose own line is first come, first served."""

    choices: int
    prompt_tokens: int
    # So many go in however long they are, so that the back end always has a prompt to read.
    at_least: int


_INTERACTIVE_LEAD = _Lead(choices=64, prompt_tokens=32_768, at_least=4)
_QUEUED_LEAD = _Lead(choices=32, prompt_tokens=16_384, at_least=2)
# A choice that is pooled never has a token, so these make up the back end's whole batch.
_POOLED_LEAD = _Lead(choices=256, prompt_tokens=32_768, at_least=4)


class Decision(NamedTuple):
    pause: list[RunningChoice]
    start: list[RunningChoice]


@dataclass(slots=True)
class _Account:
    """Of one key in one class."""

    # Its tokens, each divided by its weight.
    served: float = 0
    waiting: set[RunningChoice] = field(default_factory=set)
    # Each adapter has a heap of priority, arrival and choice. Those that no longer wait are dropped lazily.
    lines: dict[str | None, list[tuple[int, int, RunningChoice]]] = field(default_factory=dict)
    # With the position up to which each is paid for.
    running: dict[RunningChoice, int] = field(default_factory=dict)
    # Those in the back end that had no token when last seen, with the time at which they went in.
    fresh: dict[RunningChoice, float] = field(default_factory=dict)

    def next_in_line(self, held_adapters: Container[str | None]) -> RunningChoice | None:
        for line in self.lines.values():
            while line and line[0][2] not in self.waiting:
                heapq.heappop(line)
        heads = [line[0] for adapter, line in self.lines.items() if line and adapter not in held_adapters]
        return min(heads)[2] if heads else None

    def stop_waiting(self, generation: RunningChoice) -> None:
        self.waiting.remove(generation)
        if len(line := self.lines[generation.adapter]) > 2 * len(self.waiting):
            line[:] = sorted(place for place in line if place[2] in self.waiting)

    def charge(self, generation: RunningChoice) -> None:
        self.served += (generation.position - self.running[generation]) / generation.scheduling_class.weight
        self.running[generation] = generation.position

    def has_lead_left(self, lead: _Lead) -> bool:
        if len(self.fresh) < lead.at_least:
            return True
        return len(self.fresh) < lead.choices and sum(map(_prompt_cost, self.fresh)) < lead.prompt_tokens


@dataclass(slots=True)
class _Class:
    lead: _Lead
    accounts: dict[str | None, _Account] = field(default_factory=dict)
    # What the latest key to start a choice had been served. A key that has not waited saves nothing up.
    level: float = 0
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
        adapter_slots: Callable[[], int | None] = lambda: None,
    ) -> None:
        self._slots, self._can_pause = slots, can_pause
        self._adapters = AdapterSlots(adapter_slots)
        self._interactive = _Class(_POOLED_LEAD if pools else _INTERACTIVE_LEAD)
        self._queued = _Class(_POOLED_LEAD if pools else _QUEUED_LEAD)
        self._arrivals = itertools.count()
        # The queued choices in the back end, oldest first, and those of them that could not go on exactly.
        self._yielding: dict[RunningChoice, None] = {}
        self._unpausable: set[RunningChoice] = set()
        self._made_room_at = float("-inf")
        self.running = self.waiting = self.queued = 0

    @property
    def needs_clock(self) -> bool:
        """Whether a first token or the passing of time, and not only an end, could change the decision."""
        if self._slots is None:
            return False
        is_starting = any(account.fresh for account in self._interactive.accounts.values())
        return bool(self.waiting and self.running < self._slots) or bool(is_starting and self._yielding)

    def add(self, generation: RunningChoice) -> None:
        account = self._open_account(generation)
        account.waiting.add(generation)
        # One that was paused, or has moved here, goes before those of its key that have not begun.
        arrival = -1 - next(self._arrivals) if generation.position else next(self._arrivals)
        line = account.lines.setdefault(generation.adapter, [])
        heapq.heappush(line, (generation.job.priority, arrival, generation))
        self.waiting += 1

    def add_running(self, generation: RunningChoice) -> None:
        """For one that takes over the slot of a choice that has just been removed."""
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
        """Those to start count as running from now on. Those to pause have been removed."""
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
            self._make_room(now, decision)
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
            account.served = max(account.served, group.level)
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
            able = [
                (account.served, first)
                for account in group.backlogged()
                if (first := account.next_in_line(held)) and self._may_start(group, account, first)
            ]
            if not able:
                return None
            _, generation = min(able, key=lambda pair: pair[0])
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
        return account.has_lead_left(group.lead)

    def _stop_waiting(self, group: _Class, account: _Account, generation: RunningChoice) -> None:
        account.stop_waiting(generation)
        self.waiting -= 1
        if generation in group.passed_over:
            group.passed_over.remove(generation)

    def _start(self, generation: RunningChoice, now: float, decision: Decision) -> None:
        group = self._class_of(generation)
        account = group.accounts[generation.scheduling_class.key_name]
        self._stop_waiting(group, account, generation)
        group.level = max(group.level, min(one.served for one in (account, *group.backlogged())))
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
        """The newest first, which has the least to read again."""
        return (one for one in reversed(self._yielding) if not one.position or one not in self._unpausable)

    def _pause(self, generations: list[RunningChoice], decision: Decision) -> None:
        for generation in generations:
            self.remove(generation)
            decision.pause.append(generation)

    def _pause_one(self, decision: Decision) -> None:
        self._pause(list(itertools.islice(self._pausable(), 1)), decision)

    def _free_adapter_slots(self, decision: Decision) -> bool:
        """Pauses queued work that keeps an interactive choice's adapter out, and returns whether it did."""
        adapters = self._adapters.to_preempt(len(self._interactive.passed_over))
        in_the_way = [one for one in self._pausable() if one.adapter in adapters] if adapters else []
        self._pause(in_the_way, decision)
        return bool(in_the_way)

    def _is_starved(self, now: float) -> bool:
        accounts = self._interactive.accounts.values()
        return any(now - since >= PATIENCE_S for account in accounts for since in account.fresh.values())

    def _make_room(self, now: float, decision: Decision) -> None:
        """Takes back the queued choices that stand before it in the back end's line, and one that runs."""
        if now - self._made_room_at < PATIENCE_S:
            return
        self._made_room_at = now
        self._pause([one for one in self._pausable() if one.position == len(one.generated)], decision)
        self._pause_one(decision)


def _prompt_cost(generation: RunningChoice) -> int:
    """A prompt counts once, however many choices continue it."""
    return 0 if generation.choice % generation.job.n else len(generation.prompt)
