"""The `heartbeats` topic."""

from pydantic import Field

from tailrace_schemas.base import Record

# Features of an engine: it obeys `Job.thinking`, and `Constraint.structural_tag`.
THINKING_BUDGET = "thinking_budget"
STRUCTURAL_TAGS = "structural_tags"
# Of a pipeline worker: it obeys `Opened.lists_tokens`.
LISTS_TOKENS = "lists_tokens"


class Heartbeat(Record):
    id: str
    role: str = Field(description="`engine`, `gateway` or `pipeline`.")
    t: float
    state: str = Field(default="up", description="`starting`, `up`, `draining`, `gone` or `crashed`.")
    lanes: list[int] = Field(default=[], description="The lanes that it reads.")
    streams: int = Field(default=0, description="Open streams; for an engine, running choices.")
    names: list[str] = Field(default=[], description="An engine's served model names.")
    model_hash: str | None = None
    backend: str | None = None
    capacity: int | None = Field(default=None, description="Choices that an engine takes, queue included.")
    stuck: str | None = Field(default=None, description="What keeps its streams from going on, if anything.")
    features: list[str] = Field(default=[], description="What it can do that not every such process can.")
