"""Decides how much of a budget a stream is granted."""

from typing import NamedTuple

from tailrace_runtime.database.budgets import NOTHING, Amount, Budget
from tailrace_schemas.records.tokens import BUDGET_SPENT, NOTHING_GRANTED, PROMPT_OVER_BUDGET, Granted


class Demand(NamedTuple):
    stream_id: str
    team: str
    # These are totals of output tokens: granted so far, produced by the engine, and worth granting now.
    granted: int
    needed: int
    wanted: int
    prompt: Amount
    per_token: Amount
    # Queued work waits for its budget, where other requests are refused.
    may_wait: bool

    def price_of(self, tokens: int) -> Amount:
        """Return what it costs to raise the grant to this total."""
        if self.granted == NOTHING_GRANTED:
            return NOTHING if tokens == NOTHING_GRANTED else self.prompt + self.per_token * tokens
        return self.per_token * (tokens - self.granted)

    def affordable(self, left: Amount) -> int:
        """Return the highest total that `left` pays for, up to `wanted`. A prompt needs a token too."""
        base = max(self.granted, 0)
        more = (left - self.price_of(base)).buys(self.per_token)
        return int(min(base + more, self.wanted)) if more >= 1 else self.granted

    def offer(self, budget: Budget) -> int:
        """Return the total that a budget can grant. Once it is spent, no stream begins."""
        return (
            self.granted
            if self.granted == NOTHING_GRANTED and budget.is_spent
            else self.affordable(budget.left)
        )


def decide(demands: list[Demand], budgets: dict[str, Budget], t: float) -> list[tuple[Demand, Granted]]:
    """Grant or refuse each demand, and charge the grants to `budgets`, which must be up to date."""
    decisions = []
    for demand in demands:
        budget = budgets.get(demand.team, Budget())
        tokens = demand.offer(budget)
        grant = Granted(t=t, id=demand.stream_id, tokens=tokens, is_last=tokens < demand.needed)
        if tokens == NOTHING_GRANTED:
            if demand.may_wait:
                continue
            grant.error = BUDGET_SPENT if budget.is_spent else PROMPT_OVER_BUDGET
        budgets[demand.team] = budget._replace(spent=budget.spent + demand.price_of(tokens))
        decisions.append((demand, grant))
    return decisions
