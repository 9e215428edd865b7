"""What all keys share, and how much of it one key may hold."""

from dataclasses import dataclass, field
from typing import Self

from tailrace_gateway.errors import ApiError
from tailrace_gateway.limits.worker_group import SharedCounter

# A key leaves a seventh of what it holds free. So a lone key gets seven eighths of a pool, two greedy ones
# seven fifteenths each, and there is always room for one that holds little.
HELD_PER_FREE = 7
# A key that holds no more than this may take the last of a pool.
MODEST = 32


def is_fair(held: int, free: int) -> bool:
    """Both as they would be after the key has had its way."""
    return held <= MODEST or free >= held // HELD_PER_FREE


@dataclass(slots=True)
class Pool:
    # What it counts, in the plural.
    unit: str
    capacity: int
    has_several_keys: bool
    counter: SharedCounter = field(default_factory=SharedCounter)

    @property
    def held(self) -> int:
        return self.counter.total


@dataclass(slots=True)
class Share:
    """One key's part of a pool."""

    pool: Pool
    limit: int | None = None
    counter: SharedCounter = field(default_factory=SharedCounter)
    # Through other gateways, where limits are shared.
    held_elsewhere: int = 0

    @property
    def held(self) -> int:
        return self.counter.total

    def check(self, amount: int) -> None:
        pool = self.pool
        held, free = self.held + amount, pool.capacity - pool.held - amount
        if self.limit is not None and held + self.held_elsewhere > self.limit:
            message = f"This API key may have {self.limit} {pool.unit} at once."
            raise ApiError(429, message, code="rate_limit_exceeded")
        if free < 0:
            message = f"The gateway is full, with its {pool.capacity} {pool.unit}; try again shortly."
            raise ApiError(429, message, code="overloaded")
        if pool.has_several_keys and not is_fair(held, free):
            message = f"This API key has its share of the gateway's {pool.unit}; try again shortly."
            raise ApiError(429, message, code="overloaded")

    def change(self, amount: int) -> None:
        self.counter.add(amount)
        self.pool.counter.add(amount)


class Hold:
    """What one request or stream holds of a share, until it is released."""

    __slots__ = ("_amount", "_share")

    def __init__(self, share: Share, amount: int = 0) -> None:
        self._share, self._amount = share, 0
        self.grow(amount)

    def grow(self, amount: int) -> None:
        """Raises `ApiError`, and holds no more than before, if that is too much."""
        if amount:
            self._share.check(amount)
            self._share.change(amount)
            self._amount += amount

    def shrink(self, amount: int) -> None:
        amount = min(amount, self._amount)
        self._share.change(-amount)
        self._amount -= amount

    def release(self) -> None:
        self.shrink(self._amount)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
