"""The `snapshots` topic: a lane's open streams, from which a successor goes on."""

from typing import Any, Literal

from pydantic import Field

from tailrace_schemas.base import Model, Record
from tailrace_schemas.records.results import Run
from tailrace_schemas.records.tokens import NOTHING_GRANTED, Opened


class PastVerdict(Model):
    position: int = Field(description="The choice's token count when the verdict came.")
    was_finished: bool = Field(description="The choice's tokens had ended by then.")
    rule: str
    number: int
    answer: Any
    error: str | None


class ChoiceState(Model):
    tokens: str = Field(description="The choice's token ids, packed as prompts are.")
    checksum: int = Field(description="CRC-32 of the text machine's output for these tokens.")
    finished: Literal["stop", "length", "abort"] | None
    logprobs: list[dict[str, Any]]
    first_t: float | None
    first_step: int
    last_t: float
    longest_gap: float
    jailed_ms: float
    held_since: float | None
    has_prompt_logprobs: bool = False
    held_for: str | None = Field(default=None, description="The reasons in the last `jail` event.")
    verdicts: list[PastVerdict] = Field(default=[])
    lists_tokens: bool = Field(default=False, description="A choice with stages has logprobs or token ids.")


class Move(Model):
    """A stream's move to another engine, from one attempt's last activity until the next is accepted."""

    began: float
    ended: float | None = None
    reason: str
    engine: str


class StreamState(Model):
    opened: Opened
    choices: list[ChoiceState]
    sequence: int
    attempt: int
    engine: str | None
    prefill_engine: str | None = Field(default=None, description="The engine that has handed it over.")
    deaths: int
    broken: bool
    accepted_t: float | None
    waits_for_slot: bool = Field(default=False, description="It was accepted, and has never had a slot.")
    slot_t: float | None = Field(default=None, description="When it got its first slot, if it had to wait.")
    cached: dict[int, int]
    measured: int | None = None
    model_version: str | None = None
    moves: list[Move] = Field(default=[])
    isolation: str | None = Field(default=None, description="The phase of a trial that has not passed.")
    isolations_passed: int = 0
    lanes: list[int]
    history: list[Run] | None = Field(description="A stored stream's events so far.")
    first_offset: int = Field(default=0, description="The offset of its `opened` entry.")
    granted: int = Field(default=NOTHING_GRANTED, description="The `tokens` of its highest grant.")
    parked: list[dict[str, Any]] = Field(default=[], description="Its engine's entries that await a grant.")


class Undelivered(Model):
    """The metrics record of a completed stream, whose gateway may still send the client an error."""

    record: dict[str, Any]
    gateway: str
    deadline: float
    span: str | None
    moves: list[Move]


class Bookmark(Model):
    """Distinguishes a record from any other that takes its offset after Kafka has lost the log."""

    offset: int
    timestamp: int
    checksum: int = Field(description="CRC-32 of the value.")


class Snapshot(Record):
    next_offset: int = Field(description="The first offset of the `tokens` lane after the snapshot.")
    last_record: Bookmark | None = Field(default=None, description="The last record that is covered.")
    streams: list[StreamState]
    ended: list[str] = Field(description="Streams that ended lately, and must not be opened again.")
    horizon: float = Field(description="No stream that began at or before this time may be opened.")
    ended_at: dict[str, float] = Field(default={}, description="Times of the `renewed` streams in `ended`.")
    undelivered: list[Undelivered] = Field(default=[])
    fatal: list[str] = Field(default=[], description="Streams that kill workers, and are not open yet.")
