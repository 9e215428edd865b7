"""A stream whose team has a budget.

Its engine's output is *parked* until a `granted` entry in the lane pays for it. So a budget holds to the
token however fast the engine is, and recovery and replay need no database.
"""

from typing import Any

from tailrace_pipeline.core.stream import Stream
from tailrace_schemas.records.snapshots import StreamState
from tailrace_schemas.records.tokens import NOTHING_GRANTED, Fenced, Granted, StepRow

# A stream asks for more when fewer than this many granted tokens are left.
LOW_TOKENS = 256


class BudgetedStream(Stream):
    # The output tokens that it has taken, over all its choices.
    taken = 0

    @property
    def must_park(self) -> bool:
        return self.granted == NOTHING_GRANTED or bool(self.parked)

    @property
    def parked_tokens(self) -> int:
        return sum(len(StepRow(*row).tokens) for entry in self.parked for row in entry.get("rows", ()))

    def park(self, entry: dict[str, Any]) -> None:
        self._out.is_urgent |= not self.parked
        self.parked.append(entry)
        self._out.wanting[self.id] = None

    def take(self, row: list[Any], t: float) -> None:
        left = 0 if self.must_park else self.granted - self.taken
        if left < len(row[4]):
            row, rest = _split(StepRow(*row), left)
            self.park({"type": "step", "t": t, "rows": [rest]})
        if left:
            tokens = self.choices[row[2]].tokens
            before = len(tokens)
            super().take(row, t)
            self.taken += len(tokens) - before
        if left < LOW_TOKENS:
            self._out.wanting[self.id] = None

    def take_grant(self, grant: Granted) -> list[dict[str, Any]]:
        """Return the parked entries, which the caller must apply again."""
        parked, self.parked, self.granted = self.parked, [], grant.tokens
        return parked

    def run_out(self, grant: Granted) -> None:
        """End the stream, since nothing will pay for what is parked."""
        self.parked = []
        if grant.error:
            self.fail(grant.error, grant.t)
            return
        self._command({"type": "abort"})
        for choice in self.choices:
            if not choice.finished:
                self._finish(choice, "length", grant.t)

    def move(self, fence: Fenced) -> None:
        self.parked = []
        super().move(fence)

    def restore(self, state: StreamState) -> bool:
        agrees = super().restore(state)
        self.taken = sum(len(choice.tokens) for choice in self.choices)
        self._out.wanting[self.id] = None
        return agrees


def _split(row: StepRow, count: int) -> tuple[list[Any], list[Any]]:
    """Return a row with the first `count` tokens, and a row with the others."""
    logprobs = row.logprobs or []
    first = row._replace(tokens=row.tokens[:count], logprobs=logprobs[:count])
    rest = row._replace(position=row.position + count, tokens=row.tokens[count:], logprobs=logprobs[count:])
    return list(first), list(rest)
