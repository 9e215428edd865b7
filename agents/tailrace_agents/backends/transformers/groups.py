"""Sequences that go through the model together, and the tokens that their caches hold."""

from dataclasses import dataclass

from tailrace_agents.backends.transformers.model import PaddedCaches
from tailrace_agents.backends.transformers.sequence import Sequence

# Most requests are allowed to fill the context but few do, so the estimate of a sequence's output is capped
# at this. If the sequences outgrow the memory, the newest is preempted.
EXPECTED_TOKENS = 1024


def expected_length(sequence: Sequence) -> int:
    return min(sequence.limit, len(sequence.tokens) + EXPECTED_TOKENS)


@dataclass(eq=False)
class Group:
    batch: PaddedCaches
    # The sequences are in the order of the batch's rows.
    sequences: list[Sequence]

    @property
    def held(self) -> int:
        """The number of tokens in the cache, including padding."""
        return len(self.sequences) * self.batch.length

    @property
    def expected(self) -> int:
        return _expected(self.sequences)

    @property
    def is_apart(self) -> bool:
        return any(len(sequence.tokens) < sequence.apart_until for sequence in self.sequences)

    def cost_of_taking(self, other: "Group") -> int | None:
        """Return the padding that a merge adds, or None if a group must run apart or is far longer."""
        shorter, longer = sorted((self.batch.length, other.batch.length))
        if self.is_apart or other.is_apart or longer > 2 * shorter + 1024:
            return None
        return _expected(self.sequences + other.sequences) - self.expected - other.expected


def _expected(sequences: list[Sequence]) -> int:
    """Estimate the cached tokens. Each row is padded to the longest, and grows until it ends."""
    longest = max(len(sequence.tokens) for sequence in sequences)
    return sum(longest + expected_length(sequence) - len(sequence.tokens) for sequence in sequences)
