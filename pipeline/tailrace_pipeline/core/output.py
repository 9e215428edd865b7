"""What the core wants written, gathered until its owner takes it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from tailrace_schemas.records.clean import Event
from tailrace_schemas.records.snapshots import Move

# Stream id, sequence number, choice, kind, payload.
CleanRow: TypeAlias = tuple[str, int, int, str, Any]


class SpanInfo(NamedTuple):
    """What a stream's spans need beside its metrics record."""

    gateway_span: str | None = None
    moves: Sequence[Move] = ()


@dataclass(slots=True)
class LaneOutput:
    # By `clean` lane. Streams hold on to these lists, so empty them and never replace them.
    events: defaultdict[int, list[CleanRow]] = field(default_factory=lambda: defaultdict(list))
    # Stream id, `clean` lane, and all its events.
    results: list[tuple[str, int, list[Event]]] = field(default_factory=list)
    # Stream id and `clean` lane of the queued responses that an engine has begun.
    begun: list[tuple[str, int]] = field(default_factory=list)
    metrics: list[dict[str, Any]] = field(default_factory=list)
    # By stream id, for those of `metrics` that have one.
    span_infos: dict[str, SpanInfo] = field(default_factory=dict)
    # Engine id, and the record for it.
    commands: list[tuple[str, dict[str, Any]]] = field(default_factory=list)
    # Engine id, stream id and attempt of work that nobody wants.
    strays: set[tuple[str, str, int]] = field(default_factory=set)
    # Per model, how many tokens came how many milliseconds after the one before.
    gaps: defaultdict[str, dict[float, int]] = field(default_factory=lambda: defaultdict(dict))
    # It has more than the next tokens of streams that run.
    is_urgent: bool = False
    # Entries that could not be read, and errors inside a stream.
    problems: list[Exception] = field(default_factory=list)
