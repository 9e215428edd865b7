"""A limit per minute."""

import math
import time

from tailrace_gateway.limits.worker_group import SharedCounter


class Bucket:
    """A token bucket that holds at most a minute's worth, refills evenly, and can be in debt."""

    def __init__(self, spent: SharedCounter) -> None:
        self.per_minute: int | None = None
        # The amount spent through this process since it started.
        self.used = 0
        self._balance, self._counted_at = 0.0, time.monotonic()
        # Each worker of a gateway has a bucket of its own, and charges it with what the others have spent.
        self._spent, self._spent_by_others = spent, spent.others

    @property
    def balance(self) -> float:
        self.catch_up()
        return self._balance

    def catch_up(self) -> None:
        """Refill, and deduct other workers' spending. Call this often, or old spending counts as new."""
        before, self._spent_by_others = self._spent_by_others, self._spent.others
        if self.per_minute:
            now = time.monotonic()
            refilled = self._balance + (now - self._counted_at) * self.per_minute / 60
            self._balance = min(refilled, self.per_minute) - (self._spent_by_others - before)
            self._counted_at = now

    def set_limit(self, per_minute: int | None) -> None:
        """Change the limit. What was used under the previous limit still counts."""
        self.catch_up()
        used = self.per_minute - self._balance if self.per_minute else 0
        self.per_minute, self._counted_at = per_minute, time.monotonic()
        self._balance = per_minute - used if per_minute else 0

    def spend(self, amount: int) -> None:
        self.used += amount
        self._spent.add(amount)
        self.deduct(amount)

    def deduct(self, amount: float) -> None:
        if self.per_minute:
            self._balance = self.balance - amount

    def seconds_until(self, balance: float) -> float:
        return max(balance - self.balance, 0) * 60 / (self.per_minute or math.inf)
