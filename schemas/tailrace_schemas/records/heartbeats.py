"""The `heartbeats` topic."""

from pydantic import Field

from tailrace_schemas.base import Model, Record

# Features of an engine: it obeys `Job.thinking`, and `Constraint.structural_tag`.
THINKING_BUDGET = "thinking_budget"
STRUCTURAL_TAGS = "structural_tags"
# It obeys `Job.images`, and `Job.prompt_logprobs`. With either, it also obeys `Job.stops_after`.
IMAGES = "images"
PROMPT_LOGPROBS = "prompt_logprobs"
# A dispatcher lists this feature while it takes work.
QUEUE = "queue"


class KeyUse(Model):
    """What an API key has used through one process."""

    running: int
    choices: int
    requests: int = Field(description="Since the process started.")
    tokens: int = Field(description="Since the process started.")
    requests_left: float = Field(description="Of its limit per minute, as that process sees it.")
    tokens_left: float


class BacklogSize(Model):
    key_name: str | None
    model: str = Field(description="Empty where it is not known yet, or is no model's name.")
    requests: int = Field(description="Those that have not ended.")


class Heartbeat(Record):
    id: str
    role: str = Field(description="`engine`, `gateway`, `pipeline` or `dispatcher`.")
    t: float
    state: str = Field(
        default="up",
        description="`waiting` for its clock's check, `starting`, `up`, `draining`, `gone` or `crashed`.",
    )
    lanes: list[int] = Field(default=[], description="The lanes that it reads.")
    streams: int = Field(default=0, description="Open streams; for an engine, running choices.")
    names: list[str] = Field(
        default=[], description="An engine's model names, or those that a dispatcher takes work for."
    )
    adapters: list[str] = Field(default=[], description="Those of an engine's names that are adapters.")
    model_hash: str | None = None
    backend: str | None = None
    capacity: int | None = Field(default=None, description="Choices that an engine takes, queue included.")
    stuck: str | None = Field(default=None, description="What keeps its streams from going on, if anything.")
    features: list[str] = Field(default=[], description="What it can do that not every such process can.")
    slots: int | None = Field(default=None, description="Choices that an engine runs at once.")
    queued: int = Field(default=0, description="Of an engine's choices, those that yield to the others.")
    keys: dict[str, KeyUse] = Field(default={}, description="By name, with `--shared-limits`.")
    backlog: list[BacklogSize] = Field(default=[], description="What waits at a dispatcher.")
    model_version: str | None = Field(default=None, description="Of an engine's weights.")
    adapter_versions: dict[str, str] = Field(default={}, description="By name, with the weights under it.")
    group: str | None = Field(default=None, description="The same for the workers of one gateway.")

    def version_of(self, name: str) -> str | None:
        """Return the version of the model or adapter that it serves under a name."""
        return self.adapter_versions.get(name, self.model_version)
