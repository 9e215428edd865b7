"""Version 1 of the records that earlier releases stored, where they differ from today's."""

from typing import Any

from pydantic import Field

from tailrace_schemas.base import Record
from tailrace_schemas.records.queue import Progress, QueueEntry
from tailrace_schemas.records.results import Start


class OldStart(Start):
    """`ID/start` in `results`. A response's `context` has all its input, with that of earlier turns."""

    context: dict[str, Any] = Field(default={}, exclude=True)


class OldResult(Record):
    """`ID/result` in `results`."""

    events: list[tuple[int, str, Any]] = Field(min_length=1)


class OldEntry(QueueEntry):
    """`order/ID` in `queue`."""

    erased: bool = Field(default=False, exclude=True)


class OldClaim(Record):
    """`claim/REQUEST/STREAM` in `queue`."""

    opens_by: float


class OldProgress(Progress):
    """`progress/SOURCE` in `queue`. The highest `number` counts. A batch's results lie in its `parts`."""

    number: int = 0
    parts: list[str] = Field(default=[])
    counts: dict[str, int] = Field(default={})
    times: dict[str, int] = Field(default={})


class OldBatchStreams(Record):
    """`data/BATCH/streams-*` in the file store."""

    ids: list[str]


class OldCancellation(Record):
    """`data/BATCH/cancellation` in the file store."""

    at: int
