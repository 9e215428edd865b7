"""The resources that all API keys share, and how much of them one key may hold."""

from dataclasses import dataclass, field
from typing import Self

from tailrace_gateway.errors import ApiError
from tailrace_gateway.limits.worker_group import SharedCounter

# A key must leave one unit free for every 7 that it holds. So a single key can take 7/8 of a pool, two busy
# keys can take 7/15 each, and some capacity is always left for a key that holds little.
HELD_PER_FREE = 7
# A key that holds no more than this may take the last of a pool.
ALWAYS_FAIR = 32


def is_fair(held: int, free: int) -> bool:
    """Return whether a key may hold `held`, leaving `free`. Both are the amounts after its request."""
    return held <= ALWAYS_FAIR or free >= held // HELD_PER_FREE


@dataclass(slots=True)
class Pool:
    # The name of what the pool counts, in the plural.
    unit: str
    capacity: int
    has_several_keys: bool = False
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
    # The amount that the key holds through other gateways, if limits are shared.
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
        """Hold `amount` more. If that exceeds a limit, raise `ApiError` and change nothing."""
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
