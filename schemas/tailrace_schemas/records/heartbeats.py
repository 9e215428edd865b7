"""The `heartbeats` topic."""

from pydantic import Field

from tailrace_schemas.base import Model, Record

# An engine lists these features if it supports `Job.thinking` and `Constraint.structural_tag`.
THINKING_BUDGET = "thinking_budget"
STRUCTURAL_TAGS = "structural_tags"
# These mean support for `Job.images` and `Job.prompt_logprobs`. Either implies `Job.stops_after`.
IMAGES = "images"
PROMPT_LOGPROBS = "prompt_logprobs"
# A dispatcher lists the first feature while it takes work, and the second while it can run batches too.
QUEUE, BATCHES = "queue", "batches"
# A pipeline worker lists this feature, and one like `stage:NAME` for each stage that is installed.
STAGES = "stages"
# A gateway lists this feature if it accepts an issuer's tokens.
OIDC = "oidc"


class KeyUse(Model):
    """An API key's usage through one process."""

    running: int
    choices: int
    requests: int = Field(description="The total since the process started.")
    tokens: int = Field(description="The total since the process started.")
    requests_left: float = Field(description="Requests left in the key's per-minute limit, in this process.")
    tokens_left: float


class BacklogSize(Model):
    key_name: str | None
    model: str = Field(description="The model's name. Empty if it is not known yet, or names no model.")
    requests: int = Field(description="The number of requests that have not ended.")


class OpenStream(Model):
    id: str
    offset: int = Field(description="The offset of its `opened` entry.")
    lanes: list[str] = Field(description="The lanes, as `TOPIC/LANE`, that no older open stream uses.")


class LaneCheckpoint(Model):
    """The last checkpoint of a `tokens` lane. Nothing that it needs may be trimmed."""

    lane: int
    offset: int
    snapshot: int = Field(description="The offset of its snapshot.")
    oldest: list[OpenStream] = Field(description="The oldest open stream of each lane that is in use.")


class Heartbeat(Record):
    id: str
    role: str = Field(description="`engine`, `gateway`, `pipeline` or `dispatcher`.")
    t: float
    state: str = Field(
        default="up",
        description="`waiting` (for the clock check), `starting`, `up`, `draining`, `gone` or `crashed`.",
    )
    lanes: list[int] = Field(default=[], description="The lanes that the process reads.")
    streams: int = Field(default=0, description="Open streams; for an engine, choices that run or wait.")
    waiting: int = Field(default=0, description="An engine's choices that wait for a slot.")
    names: list[str] = Field(
        default=[], description="An engine's model names, or those that a dispatcher takes work for."
    )
    adapters: list[str] = Field(default=[], description="The entries of `names` that are adapters.")
    model_hash: str | None = None
    backend: str | None = None
    engine_role: str | None = Field(default=None, description="`prefill` or `decode`; null for both.")
    capacity: int | None = Field(default=None, description="Choices that an engine takes, queue included.")
    stuck: str | None = Field(default=None, description="Why its streams cannot progress, or null.")
    features: list[str] = Field(default=[], description="The optional features that the process supports.")
    slots: int | None = Field(default=None, description="Choices that an engine runs at once.")
    queued: int = Field(default=0, description="An engine's choices of queued work, which yield to others.")
    keys: dict[str, KeyUse] = Field(default={}, description="Usage by key name, with `--shared-limits`.")
    backlog: list[BacklogSize] = Field(default=[], description="A dispatcher's unfinished requests.")
    model_version: str | None = Field(default=None, description="The version of an engine's weights.")
    adapter_versions: dict[str, str] = Field(default={}, description="Versions by name, base included.")
    group: str | None = Field(default=None, description="A name shared by the workers of one gateway.")
    read_offset: int | None = Field(
        default=None, description="How far an engine has read `requests`, or a gateway `clean`."
    )
    prefix_offsets: dict[str, int] = Field(
        default={}, description="By lane of `requests`, the oldest record that a gateway's prompts may need."
    )
    checkpoints: list[LaneCheckpoint] = Field(default=[], description="Those of a pipeline worker's lanes.")
    cannot_trim: str | None = Field(default=None, description="Why Kafka does not let this worker trim.")
    store_retention_ms: float | None = Field(default=None, description="A gateway's option of that name.")
    rules_hash: str | None = Field(default=None, description="The guards of a gateway or a dispatcher.")

    def version_of(self, name: str) -> str | None:
        """Return the version of the model or adapter that the engine serves under a name."""
        return self.adapter_versions.get(name, self.model_version)
