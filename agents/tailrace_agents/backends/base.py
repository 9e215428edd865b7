"""The contract between the engine agent and a back end: token ids in, token ids out."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Protocol

from tailrace_agents.backends.thinking import ThinkingWatch
from tailrace_agents.cache.held import HeldPrefixes
from tailrace_runtime.models.prefixes import prefix_hashes
from tailrace_runtime.service.settings import EngineSettings
from tailrace_schemas.records.heartbeats import PROMPT_LOGPROBS, THINKING_BUDGET
from tailrace_schemas.records.job import Job, TokenIds
from tailrace_schemas.records.model_card import ModelCard
from tailrace_schemas.records.tokens import Failure, PromptRow, TokenLogprobs


class Refusal(Exception):
    """The back end cannot do this job. The client gets the message, as a 400 unless told otherwise."""

    def __init__(
        self, message: str, param: str | None = None, *, status: int = 400, code: str = "invalid_request"
    ) -> None:
        super().__init__(message)
        self.failure = Failure(code=code, message=message, status=status, param=param)


class SchedulingClass(NamedTuple):
    """What decides a stream's turn."""

    key_name: str | None = None
    weight: float = 1
    is_queued: bool = False


@dataclass(eq=False, slots=True)
class RunningChoice:
    """One choice of one attempt."""

    stream_id: str
    attempt: int
    choice: int
    job: Job
    # As the model sees it, with the tokens of its images.
    prompt: TokenIds
    # What earlier attempts produced. It counts towards `max_tokens` and `min_tokens`.
    generated: Sequence[int] = ()
    # Tokens so far, those of earlier attempts included. The outlet advances it.
    position: int = field(init=False)
    # For the outlet, while the reasoning may still outrun a budget.
    watch: ThinkingWatch | None = None
    scheduling_class: SchedulingClass = field(default_factory=SchedulingClass)
    adapter: str | None = None
    # All its tokens so far, if it is queued and so may be paused. The outlet adds to them.
    said: list[int] | None = field(init=False)

    def __post_init__(self) -> None:
        self.position = len(self.generated)
        self.said = list(self.generated) if self.scheduling_class.is_queued else None

    def going_on(self, tokens: Sequence[int]) -> "RunningChoice":
        """Its successor in the same attempt."""
        return replace(self, generated=tokens)

    @property
    def prompt_logprobs(self) -> int | None:
        """The alternatives that are wanted for each. They have been told already if a token has."""
        return None if self.generated else self.job.prompt_logprobs

    def prompt_prefixes(self) -> list[int]:
        return prefix_hashes(self.prompt, self.adapter, self.job.cache_salt)

    @property
    def seed(self) -> int | None:
        """Differs per choice, as in vLLM."""
        seed = self.job.sampling.seed
        return None if seed is None else seed + self.choice % self.job.n


class Reporter(Protocol):
    """Where a back end reports, on the event loop's thread. One turn of the loop makes one step.

    Reports about a generation that has ended or was aborted are dropped.
    """

    def tokens(
        self, generation: RunningChoice, token_ids: list[int], logprobs: list[TokenLogprobs] | None = None
    ) -> None:
        """New tokens, end-of-sequence and stop tokens included. Logprobs are finite."""

    def cached(self, generation: RunningChoice, count: int) -> None:
        """Prompt tokens served from a cache; said before the first tokens."""

    def prompt_logprobs(self, generation: RunningChoice, rows: list[PromptRow]) -> None:
        """A row for each token of the prompt but the first; said before the first tokens."""

    def pooled(self, generation: RunningChoice, values: Sequence[float]) -> None:
        """The embedding or the score, which ends the choice."""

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
    features: frozenset[str] = frozenset({THINKING_BUDGET, PROMPT_LOGPROBS})

    def __init__(self, settings: EngineSettings, card: ModelCard, reporter: Reporter) -> None:
        self.settings, self.card, self.reporter = settings, card, reporter
        # The most choices that it runs at once, or None for any number. The agent holds the others back.
        self.slots = settings.max_num_seqs
        # The names of those that it has loaded.
        self.adapters: list[str] = []
        # The most adapters that share a batch, or None for any number. The agent makes them take turns.
        self.adapter_slots: int | None = None
        # The options that change what the weights compute, such as `dtype`. They are part of the version.
        self.load_options: dict[str, object] = {}
        # Of the model under None, and of adapters by name. The agent fills it in.
        self.versions: dict[str | None, str] = {}
        # What its cache holds, for routing. One that has a prefix cache keeps this up to date.
        self.prefixes: HeldPrefixes | None = None

    def version_of(self, name: str | None) -> str | None:
        return self.versions.get(name) or self.versions.get(None)

    def check(self, generations: list[RunningChoice]) -> None:  # noqa: B027
        """Raises the `Refusal` that `add` would, where that is quick. For choices that have to wait."""

    def can_pause(self, generation: RunningChoice) -> bool:
        """Whether it would go on from its tokens exactly as it would have without a pause."""
        return True

    async def with_images(self, job: Job) -> TokenIds:
        """The job's prompt as the model will see it. Only for a back end with the feature `IMAGES`."""
        raise NotImplementedError

    @abstractmethod
    async def start(self) -> None:
        """Loads the model. It may replace its `card`, `features` and other attributes with what it learns."""

    @abstractmethod
    async def add(self, generations: list[RunningChoice]) -> None:
        """Begins choices of one attempt, or raises `Refusal` having begun none.

        Each has at least one token left to generate, and `generated` holds no stop token.
        """

    @abstractmethod
    def abort(self, generation: RunningChoice) -> None:
        """Stops work on it soon. Harmless if it has ended or was never begun."""

    @abstractmethod
    async def stop(self) -> None: ...
