"""Decides whether this process's clock agrees with the cluster's.

Every process has a vote, and so has the broker. No single wrong clock can stop the others that way, not
even the broker's.
"""

import statistics

# Two clocks that both pass are well within `CLOCK_SKEW_MS` of each other.
TOLERANCE_MS = 15_000
# Delayed heartbeats look like wrong clocks for a moment.
LOST_VOTES_TO_FAIL = 3


class ClockCheck:
    def __init__(self) -> None:
        self.has_ever_agreed = False
        # This describes the clock's error, or is None while the clock is accepted.
        self.problem: str | None = None
        self._lost_votes = 0

    def vote(self, offsets_ms: list[float]) -> bool:
        """Return whether this clock wins the vote, given the other clocks' offsets from it.

        A tie changes nothing: a working process continues, and a new process keeps waiting.
        """
        dissent = [offset for offset in offsets_ms if abs(offset) > TOLERANCE_MS]
        agreeing = [[one for one in dissent if abs(one - other) <= TOLERANCE_MS] for other in dissent]
        rivals = max(agreeing, key=len, default=[])
        margin = 1 + len(offsets_ms) - len(dissent) - len(rivals)
        if margin > 0:
            self.has_ever_agreed, self.problem, self._lost_votes = True, None, 0
            return True
        self._lost_votes += margin < 0 or not self.has_ever_agreed
        if self._lost_votes >= LOST_VOTES_TO_FAIL:
            offset_s = statistics.median_low(rivals) / 1000
            direction = "behind" if offset_s > 0 else "ahead of"
            self.problem = (
                f"its clock is {abs(offset_s):.0f} s {direction} the cluster's, so it takes no work"
            )
        return False
