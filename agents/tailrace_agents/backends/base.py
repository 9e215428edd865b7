"""The contract between the engine agent and a back end: token ids in, token ids out."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Protocol

from tailrace_agents.backends.thinking import ThinkingWatch
from tailrace_agents.cache.held import HeldPrefixes
from tailrace_runtime.models.prefixes import prefix_hashes
from tailrace_runtime.service.settings import EngineSettings
from tailrace_schemas.records.heartbeats import PROMPT_LOGPROBS, THINKING_BUDGET
from tailrace_schemas.records.job import Job, TokenIds
from tailrace_schemas.records.model_card import ModelCard
from tailrace_schemas.records.tokens import Failure, HandOver, PromptRow, TokenLogprobs


class Refusal(Exception):
    """The back end cannot do this job. The client gets the message, with status 400 by default."""

    def __init__(
        self, message: str, param: str | None = None, *, status: int = 400, code: str = "invalid_request"
    ) -> None:
        super().__init__(message)
        self.failure = Failure(code=code, message=message, status=status, param=param)


class SchedulingClass(NamedTuple):
    """The properties of a stream that decide when the fair scheduler runs it."""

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
    # The prompt as the model sees it, including the tokens of its images.
    prompt: TokenIds
    # The tokens from before a retry or a pause. They count towards `max_tokens` and `min_tokens`.
    generated: Sequence[int] = ()
    # The number of tokens so far, including `generated`. The reporter advances it.
    position: int = field(init=False)
    # The reporter uses this while the reasoning may still exceed its budget.
    watch: ThinkingWatch | None = None
    scheduling_class: SchedulingClass = field(default_factory=SchedulingClass)
    adapter: str | None = None
    # On a prefill engine, the back end only reads the prompt, and the stream then goes to this engine.
    decode_engine: str | None = None
    # On a decode engine, the back end fetches the prompt's cache with this, or else reads the prompt.
    hand_over: HandOver | None = None
    # All tokens so far, kept only if the choice may be paused. The reporter appends to them.
    all_tokens: list[int] | None = field(init=False)

    def __post_init__(self) -> None:
        self.position = len(self.generated)
        self.all_tokens = list(self.generated) if self.scheduling_class.is_queued else None

    def resumed_from(self, tokens: Sequence[int]) -> "RunningChoice":
        """Return a successor that continues from `tokens` in the same attempt."""
        return replace(self, generated=tokens, hand_over=None)

    @property
    def prompt_logprobs(self) -> int | None:
        """The number of alternatives per prompt token, or None if unwanted or already reported."""
        return None if self.generated else self.job.prompt_logprobs

    def prompt_prefixes(self) -> list[int]:
        return prefix_hashes(self.prompt, self.adapter, self.job.cache_salt)

    @property
    def seed(self) -> int | None:
        """The seed, which differs per choice as in vLLM."""
        seed = self.job.sampling.seed
        return None if seed is None else seed + self.choice % self.job.n


class Reporter(Protocol):
    """Receives a back end's reports on the event loop's thread. One turn of the loop makes one step.

    Reports about a choice that has ended or was aborted are dropped.
    """

    def tokens(
        self, generation: RunningChoice, token_ids: list[int], logprobs: list[TokenLogprobs] | None = None
    ) -> None:
        """Report new tokens, including end-of-sequence and stop tokens. Logprobs must be finite."""

    def cached(self, generation: RunningChoice, count: int) -> None:
        """Report how many prompt tokens came from a cache. Call this before the first tokens."""

    def prompt_logprobs(self, generation: RunningChoice, rows: list[PromptRow]) -> None:
        """Report a row for each prompt token but the first. Call this before the first tokens."""

    def pooled(self, generation: RunningChoice, values: Sequence[float]) -> None:
        """Report the embedding, the score or the labels' probabilities, which ends the choice."""

    def prefilled(self, generation: RunningChoice, params: dict[str, Any], lease_s: float) -> None:
        """End a prefill engine's choice. For `lease_s`, a decode engine can fetch its cache with `params`."""

    def end(self, generation: RunningChoice, reason: Literal["stop", "length"]) -> None: ...

    def fail(self, generation: RunningChoice, failure: Failure) -> None:
        """End the choice's whole stream with an error."""

    def progress(self) -> None:
        """Report work that gave no token, such as part of a long prefill."""

    def crashed(self, error: BaseException) -> None:
        """Report that the back end cannot recover. The agent exits, and its streams move elsewhere."""

    async def wait_for_capacity(self) -> None:
        """Wait while writes to Kafka are behind. Back ends that can outrun Kafka call this."""


class Backend(ABC):
    # Heartbeats list these features. The engine gets only streams whose required features are among them.
    # The agent enforces thinking budgets for every back end.
    features: frozenset[str] = frozenset({THINKING_BUDGET, PROMPT_LOGPROBS})

    def __init__(self, settings: EngineSettings, card: ModelCard, reporter: Reporter) -> None:
        self.settings, self.card, self.reporter = settings, card, reporter
        # The most choices that the back end runs at once, or None for no limit. The agent holds the rest.
        self.slots = settings.max_num_seqs
        # The names of the loaded adapters.
        self.adapters: list[str] = []
        # The most adapters that share a batch, or None for any number. The agent makes them take turns.
        self.adapter_slots: int | None = None
        # The options that change what the weights compute, such as `dtype`. They are part of the version.
        self.load_options: dict[str, object] = {}
        # The model's version under None, and each adapter's under its name. The agent fills this in.
        self.versions: dict[str | None, str] = {}
        # The cached prefixes, for routing. A back end that has a prefix cache keeps this up to date.
        self.prefixes: HeldPrefixes | None = None

    def version_of(self, name: str | None) -> str | None:
        return self.versions.get(name) or self.versions.get(None)

    def check(self, generations: list[RunningChoice]) -> None:  # noqa: B027
        """Raise the `Refusal` that `add` would, if that is quick. This is called for choices that wait."""

    def can_pause(self, generation: RunningChoice) -> bool:
        """Return whether the choice would resume from its tokens exactly as if it had not been paused."""
        return True

    async def with_images(self, job: Job) -> TokenIds:
        """Return the prompt with its image tokens. Only back ends with the `IMAGES` feature need this."""
        raise NotImplementedError

    @abstractmethod
    async def start(self) -> None:
        """Load the model. This may update `card`, `features` and other attributes from the loaded model."""

    @abstractmethod
    async def add(self, generations: list[RunningChoice]) -> None:
        """Start choices of one attempt, or raise `Refusal` and start none.

        Each choice has at least one token left to generate, and its `generated` holds no stop token.
        """

    @abstractmethod
    def abort(self, generation: RunningChoice) -> None:
        """Stop work on the choice soon. This is harmless if the choice has ended or never started."""

    @abstractmethod
    async def stop(self) -> None: ...
