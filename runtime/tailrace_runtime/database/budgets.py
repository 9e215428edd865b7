"""Reads the teams' budgets, and what has been spent of them."""

import math
import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, func, select

from tailrace_runtime.clock import now_ms
from tailrace_runtime.database.tables import budgets, spending, usage
from tailrace_runtime.database.usage_rows import IS_OPEN
from tailrace_schemas.records.prices import Price

# Grants stop at this multiple of a budget. The excess pays for the tokens that are granted ahead of need, so
# a team is refused only when it has really spent its budget.
CEILING = 1.01


@dataclass(frozen=True, slots=True)
class Amount:
    """An amount in both units in which a budget can be set."""

    tokens: float = 0
    cost: float = 0

    @classmethod
    def of(cls, price: Price | None, **usage: int) -> "Amount":
        tokens = usage.get("prompt_tokens", 0) + usage.get("completion_tokens", 0)
        return cls(tokens, price.cost(usage) if price else 0)

    def __add__(self, other: "Amount") -> "Amount":
        return Amount(self.tokens + other.tokens, self.cost + other.cost)

    def __sub__(self, other: "Amount") -> "Amount":
        return Amount(self.tokens - other.tokens, self.cost - other.cost)

    def __mul__(self, factor: float) -> "Amount":
        return Amount(self.tokens * factor, self.cost * factor)

    def reaches(self, limit: "Amount") -> bool:
        return self.tokens >= limit.tokens or self.cost >= limit.cost

    def buys(self, each: "Amount") -> float:
        """Return how many times this amount pays for `each`. That is negative if the amount is."""
        pairs = ((self.tokens, each.tokens), (self.cost, each.cost))
        return min(left / price if price else math.copysign(math.inf, left) for left, price in pairs)


NOTHING = Amount()


class Budget(NamedTuple):
    # A unit without a limit is infinite.
    limit: Amount = Amount(math.inf, math.inf)
    spent: Amount = NOTHING

    @property
    def is_spent(self) -> bool:
        return self.spent.reaches(self.limit)

    @property
    def left(self) -> Amount:
        return self.limit * CEILING - self.spent


def month_of(t_ms: float) -> str:
    return time.strftime("%Y-%m", time.gmtime(t_ms / 1000))


# Gateways run this twice a second, and building a statement costs more than running it.
_ENDED = (
    select(budgets, spending.c.tokens.label("spent_tokens"), spending.c.cost.label("spent_cost"))
    .outerjoin(spending, (spending.c.team == budgets.c.team) & (spending.c.month == bindparam("month")))
    .where(budgets.c.tokens.is_not(None) | budgets.c.cost.is_not(None))
)
# The concatenation keeps SQLite from using the index of teams, which would read all of a team's rows.
_HELD = [
    select(func.sum(column)).where(IS_OPEN, usage.c.team.concat("") == budgets.c.team).label(column.name)
    for column in (usage.c.held_tokens, usage.c.held_cost)
]
_WITH_OPEN_STREAMS = _ENDED.add_columns(*_HELD)


def read_budgets(connection: Connection, *, with_open_streams: bool = False) -> dict[str, Budget]:
    """Return each budget that has a limit. It is one statement, so that no stream is counted twice."""
    query = _WITH_OPEN_STREAMS if with_open_streams else _ENDED
    rows = connection.execute(query, {"month": month_of(now_ms())})
    return {row["team"]: _budget(row) for row in rows.mappings()}


def lock_budgets(connection: Connection, teams: Collection[str]) -> None:
    """Make other workers wait until this transaction ends, before they grant anything of these budgets."""
    query = select(budgets.c.team).where(budgets.c.team.in_(teams)).order_by(budgets.c.team)
    connection.execute(query.with_for_update())


def _budget(row: Any) -> Budget:
    units = ("tokens", "cost")
    limits = (math.inf if row[unit] is None else row[unit] for unit in units)
    spent = (float(row[f"spent_{unit}"] or 0) + float(row.get(f"held_{unit}") or 0) for unit in units)
    return Budget(Amount(*limits), Amount(*spent))
