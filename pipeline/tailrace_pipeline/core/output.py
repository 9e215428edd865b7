"""The output that the core buffers until the worker writes it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from tailrace_schemas.records.snapshots import Move

# Stream id, sequence number, choice, kind, payload.
CleanRow: TypeAlias = tuple[str, int, int, str, Any]


class SpanInfo(NamedTuple):
    """The data that a stream's spans need in addition to its metrics record."""

    gateway_span: str | None = None
    moves: Sequence[Move] = ()


@dataclass(slots=True)
class LaneOutput:
    # Events by `clean` lane. Streams hold references to these lists, so clear them and never replace them.
    events: defaultdict[int, list[CleanRow]] = field(default_factory=lambda: defaultdict(list))
    # The id and the encoded runs of each stored stream that has ended.
    results: list[tuple[str, bytes]] = field(default_factory=list)
    # The ids of the queued responses, and of the stored turns of runs, that an engine has begun.
    begun: list[str] = field(default_factory=list)
    metrics: list[dict[str, Any]] = field(default_factory=list)
    # Span data by stream id, for the records in `metrics` that have any.
    span_infos: dict[str, SpanInfo] = field(default_factory=dict)
    # Engine id, and the record to send to that engine.
    commands: list[tuple[str, dict[str, Any]]] = field(default_factory=list)
    # Engine id, stream id and attempt of work that an engine still runs for an ended or fenced attempt.
    strays: set[tuple[str, str, int]] = field(default_factory=set)
    # The ids of the streams that may be waiting for a verdict.
    asking: dict[str, None] = field(default_factory=dict)
    # The ids of the streams that may need a grant of their team's budget.
    wanting: dict[str, None] = field(default_factory=dict)
    # The ids of the streams that have ended without a metrics record.
    unrecorded: list[str] = field(default_factory=list)
    # Per model, a count of each gap between two steps of a choice, in milliseconds.
    gaps: defaultdict[str, dict[float, int]] = field(default_factory=lambda: defaultdict(dict))
    # True if the output holds more than the next tokens of running streams, and so must not be delayed.
    is_urgent: bool = False
    # Entries that could not be read, and errors inside a stream.
    problems: list[Exception] = field(default_factory=list)
