"""Sequences that go through the model together, and the tokens that their caches hold."""

from dataclasses import dataclass

from tailrace_agents.backends.transformers.model import PaddedCaches
from tailrace_agents.backends.transformers.sequence import Sequence

# Most requests may fill the context and few do, so a sequence is expected to write no more than this.
# If they do outgrow the memory, the newest gives way.
EXPECTED_TOKENS = 1024


def expected_length(sequence: Sequence) -> int:
    return min(sequence.limit, len(sequence.tokens) + EXPECTED_TOKENS)


@dataclass(eq=False)
class Group:
    batch: PaddedCaches
    # One for each row of the batch.
    sequences: list[Sequence]

    @property
    def held(self) -> int:
        """Padding included."""
        return len(self.sequences) * self.batch.length

    @property
    def expected(self) -> int:
        return _expected(self.sequences)

    @property
    def is_apart(self) -> bool:
        return any(len(sequence.tokens) < sequence.apart_until for sequence in self.sequences)

    def cost_of_taking(self, other: "Group") -> int | None:
        """The padding that it adds. None if a very long prompt would join short ones, or the reverse."""
        shorter, longer = sorted((self.batch.length, other.batch.length))
        if self.is_apart or other.is_apart or longer > 2 * shorter + 1024:
            return None
        return _expected(self.sequences + other.sequences) - self.expected - other.expected


def _expected(sequences: list[Sequence]) -> int:
    """Every row is as long as the longest, until it ends."""
    longest = max(len(sequence.tokens) for sequence in sequences)
    return sum(longest + expected_length(sequence) - len(sequence.tokens) for sequence in sequences)
