"""The contract between the engine agent and a back end: token ids in, token ids out."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from tailrace_agents.thinking import ThinkingWatch
from tailrace_runtime.settings import EngineSettings
from tailrace_schemas.heartbeats import THINKING_BUDGET
from tailrace_schemas.job import Job, TokenIds
from tailrace_schemas.model_card import ModelCard
from tailrace_schemas.tokens import Failure, TokenLogprobs


class Refusal(Exception):
    """The back end cannot do this job. The client gets the message, as a 400 unless told otherwise."""

    def __init__(
        self, message: str, param: str | None = None, *, status: int = 400, code: str = "invalid_request"
    ) -> None:
        super().__init__(message)
        self.failure = Failure(code=code, message=message, status=status, param=param)


@dataclass(eq=False, slots=True)
class RunningChoice:
    """One choice of one attempt."""

    stream_id: str
    attempt: int
    choice: int
    job: Job
    prompt: TokenIds
    # What earlier attempts produced. It counts towards `max_tokens` and `min_tokens`.
    generated: Sequence[int] = ()
    # Tokens so far, those of earlier attempts included. The outlet advances it.
    position: int = field(init=False)
    # For the outlet, while the reasoning may still outrun a budget.
    watch: ThinkingWatch | None = None

    def __post_init__(self) -> None:
        self.position = len(self.generated)

    @property
    def seed(self) -> int | None:
        """Differs per choice, as in vLLM."""
        seed = self.job.sampling.seed
        return None if seed is None else seed + self.choice % self.job.n


class Outlet(Protocol):
    """Where a back end reports, on the event loop's thread. One turn of the loop makes one step.

    Reports about a generation that has ended or was aborted are dropped.
    """

    def tokens(
        self, generation: RunningChoice, token_ids: list[int], logprobs: list[TokenLogprobs] | None = None
    ) -> None:
        """New tokens, end-of-sequence and stop tokens included. Logprobs are finite."""

    def cached(self, generation: RunningChoice, count: int) -> None:
        """Prompt tokens served from a cache; said before the first tokens."""

    def end(self, generation: RunningChoice, reason: Literal["stop", "length"]) -> None: ...

    def fail(self, generation: RunningChoice, failure: Failure) -> None:
        """Ends the generation's whole stream with an error."""

    def progress(self) -> None:
        """The back end did work that gave no token, such as part of a long prefill."""

    def crashed(self, error: BaseException) -> None:
        """The back end is beyond repair. The agent exits, and its streams move to other engines."""

    async def room(self) -> None:
        """Waits while Kafka is behind. For back ends that can outrun it."""


class Backend(ABC):
    # What its heartbeats list. It gets only streams whose `needs` are among them.
    # The agent keeps to a thinking budget for any back end.
    features: frozenset[str] = frozenset({THINKING_BUDGET})

    def __init__(self, settings: EngineSettings, card: ModelCard, outlet: Outlet) -> None:
        self.settings, self.card, self.outlet = settings, card, outlet

    @abstractmethod
    async def start(self) -> None:
        """Loads the model. May replace `self.card` with what it learns, such as the context length."""

    @abstractmethod
    async def add(self, generations: list[RunningChoice]) -> None:
        """Begins the choices of one attempt, or raises `Refusal` having begun none.

        Each has at least one token left to generate, and `generated` holds no stop token.
        """

    @abstractmethod
    def abort(self, generation: RunningChoice) -> None:
        """Stops work on it soon. Harmless if it has ended or was never begun."""

    @abstractmethod
    async def stop(self) -> None: ...
