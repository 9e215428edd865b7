"""Decides which choices the back end runs, and which wait. The caller supplies the clock.

Interactive work goes before queued work. Within each class, the key that has had the fewest tokens for its
weight goes next, as in VTC (arXiv:2401.00588). Within a key, the lowest `priority` does, and then the oldest.
"""

import heapq
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tailrace_agents.backends.base import RunningChoice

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
    # Priority, arrival and choice. Those that are no longer waiting are dropped when they come up.
    line: list[tuple[int, int, RunningChoice]] = field(default_factory=list)
    # With the position up to which each is paid for.
    running: dict[RunningChoice, int] = field(default_factory=dict)
    # Those in the back end that had no token when last seen, with the time at which they went in.
    fresh: dict[RunningChoice, float] = field(default_factory=dict)

    def next_in_line(self) -> RunningChoice:
        while self.line[0][2] not in self.waiting:
            heapq.heappop(self.line)
        return self.line[0][2]

    def charge(self, generation: RunningChoice) -> None:
        self.served += (generation.position - self.running[generation]) / generation.standing.weight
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

    def backlogged(self) -> list[_Account]:
        return [account for account in self.accounts.values() if account.waiting]

    def bring_up_to_date(self) -> None:
        is_contested = len(self.backlogged()) > 1
        for account in self.accounts.values():
            account.fresh = {one: t for one, t in account.fresh.items() if one.position == len(one.generated)}
            if is_contested and account.waiting:
                for generation in account.running:
                    account.charge(generation)


class Turns:
    def __init__(
        self, slots: int | None, can_pause: Callable[[RunningChoice], bool], *, pools: bool = False
    ) -> None:
        self._slots, self._can_pause = slots, can_pause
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
        heapq.heappush(account.line, (generation.job.priority, arrival, generation))
        self.waiting += 1

    def add_running(self, generation: RunningChoice) -> None:
        """For one that takes over the slot of a choice that has just been removed."""
        self._run(self._open_account(generation), generation)

    def remove(self, generation: RunningChoice) -> None:
        group, key_name = self._class_of(generation), generation.standing.key_name
        if not (account := group.accounts.get(key_name)):
            return
        if generation in account.running:
            account.charge(generation)
            del account.running[generation]
            account.fresh.pop(generation, None)
            self._yielding.pop(generation, None)
            self._unpausable.discard(generation)
            self.running -= 1
        elif generation in account.waiting:
            account.waiting.remove(generation)
            self.waiting -= 1
            if len(account.line) > 2 * len(account.waiting):
                account.line = sorted(place for place in account.line if place[2] in account.waiting)
        else:
            return
        if generation.standing.is_queued:
            self.queued -= 1
        if not (account.running or account.waiting):
            del group.accounts[key_name]

    def decide(self, now: float) -> Decision:
        """Those to start count as running from now on. Those to pause have been removed."""
        decision = Decision([], [])
        for group in (self._interactive, self._queued):
            group.bring_up_to_date()
        while account := self._next_account(self._interactive):
            if self._is_full and not self._pause_one(decision):
                break
            self._start(self._interactive, account, now, decision)
        if self._is_starved(now):
            self._make_room(now, decision)
        elif not self._interactive.backlogged():
            while not self._is_full and (account := self._next_account(self._queued)):
                self._start(self._queued, account, now, decision)
        return decision

    @property
    def _is_full(self) -> bool:
        return self._slots is not None and self.running >= self._slots

    def _class_of(self, generation: RunningChoice) -> _Class:
        return self._queued if generation.standing.is_queued else self._interactive

    def _open_account(self, generation: RunningChoice) -> _Account:
        group = self._class_of(generation)
        account = group.accounts.setdefault(generation.standing.key_name, _Account())
        if not account.waiting:
            account.served = max(account.served, group.level)
        if generation.standing.is_queued:
            self.queued += 1
        return account

    def _next_account(self, group: _Class) -> _Account | None:
        able = [account for account in group.backlogged() if self._may_start(group, account)]
        return min(able, key=lambda account: account.served, default=None)

    def _may_start(self, group: _Class, account: _Account) -> bool:
        if self._slots is None:
            return True
        if group is self._queued and not self._can_pause(account.next_in_line()):
            most_unpausable = max(self._slots * 3 // 4, 1)
            if len(self._unpausable) >= most_unpausable:
                return False
        return account.has_lead_left(group.lead)

    def _start(self, group: _Class, account: _Account, now: float, decision: Decision) -> None:
        generation = account.next_in_line()
        heapq.heappop(account.line)
        account.waiting.remove(generation)
        self.waiting -= 1
        group.level = max(group.level, min(one.served for one in (account, *group.backlogged())))
        if not generation.position:
            account.served += _prompt_cost(generation) / generation.standing.weight
        if self._slots is not None:
            account.fresh[generation] = now
        self._run(account, generation)
        decision.start.append(generation)

    def _run(self, account: _Account, generation: RunningChoice) -> None:
        account.running[generation] = generation.position
        self.running += 1
        if generation.standing.is_queued:
            self._yielding[generation] = None
            if not self._can_pause(generation):
                self._unpausable.add(generation)

    def _pausable(self) -> Iterator[RunningChoice]:
        """The newest first, which has the least to read again."""
        return (one for one in reversed(self._yielding) if not one.position or one not in self._unpausable)

    def _pause_one(self, decision: Decision) -> bool:
        if generation := next(self._pausable(), None):
            self.remove(generation)
            decision.pause.append(generation)
        return generation is not None

    def _is_starved(self, now: float) -> bool:
        accounts = self._interactive.accounts.values()
        return any(now - since >= PATIENCE_S for account in accounts for since in account.fresh.values())

    def _make_room(self, now: float, decision: Decision) -> None:
        """Takes back the queued choices that stand before it in the back end's line, and one that runs."""
        if now - self._made_room_at < PATIENCE_S:
            return
        self._made_room_at = now
        for generation in [one for one in self._pausable() if one.position == len(one.generated)]:
            self.remove(generation)
            decision.pause.append(generation)
        self._pause_one(decision)


def _prompt_cost(generation: RunningChoice) -> int:
    """A prompt counts once, however many choices continue it."""
    return 0 if generation.choice % generation.job.n else len(generation.prompt)
