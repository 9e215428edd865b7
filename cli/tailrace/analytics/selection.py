"""Picks requests by their metrics records, each request once."""

import asyncio
import sqlite3
from collections.abc import AsyncGenerator, Iterable, Iterator
from typing import Any, Literal, Self, TypeAlias

from pydantic import Field, model_validator
from pydantic_core import PydanticCustomError

from tailrace.analytics.output import print_stderr
from tailrace.analytics.times import Time, show_time
from tailrace.options.parsing import flag
from tailrace_runtime.clock import CLOCK_SKEW_MS
from tailrace_runtime.encoding.json_values import loads
from tailrace_runtime.encoding.records import BadRecord, decode, encode, validate
from tailrace_runtime.kafka.chunks import WholeRecord
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.follower import Follower
from tailrace_runtime.kafka.reader import Reader
from tailrace_runtime.kafka.scanning import scan, with_kafka_timeout
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.service.settings import KafkaSettings
from tailrace_schemas.records.metrics import RequestMetrics

Row: TypeAlias = dict[str, Any]
Outcome: TypeAlias = Literal[
    "completed",
    "cancelled",
    "failed",
    "stop",
    "length",
    "tool_calls",
    "content_filter",
    "malformed",
    "migrated",
    "guarded",
]
COLUMNS = list(RequestMetrics.model_fields)
FILTERS = ("since", "until", "model", "key", "outcome", "replayed")
# How many ids are kept to drop repeats. A pipeline that goes back to its checkpoint repeats far fewer.
REMEMBERED_WHILE_FOLLOWING = 1_000_000
MAX_WARNINGS = 10


class RangeSettings(KafkaSettings):
    kafka_wait: float = Field(default=15, gt=0, description="Seconds to wait for an answer from Kafka.")
    since: Time = Field(default=None, description="Earliest request start: ISO 8601, or an age like 15m.")
    until: Time = Field(default=None, description="Only requests that began before this time.")

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.since is not None and self.until is not None and self.since >= self.until:
            raise PydanticCustomError("range", "--since must be earlier than --until")
        return self


class SelectionSettings(RangeSettings):
    model: list[str] = Field(default=[], description="Only these served model names.")
    key: list[str] = Field(default=[], description="Only these names of API keys.")
    outcome: list[Outcome] = Field(
        default=[],
        description="Only requests with one of: completed, cancelled, failed, stop, length, tool_calls, "
        "content_filter, malformed (a broken tool call), migrated (more than one attempt), "
        "guarded (a rule matched).",
    )
    replayed: Literal["include", "exclude", "only"] | None = Field(
        default=None, description="Replayed requests (default: not in summaries and recordings)."
    )

    def filters(self) -> str:
        """Return the filters as flags, since one may come from a variable that was meant for an engine."""

        def show(value: Any) -> str:
            if isinstance(value, list):
                return " ".join(value)
            return value if isinstance(value, str) else show_time(value)

        values = {name: value for name in FILTERS if (value := getattr(self, name)) not in (None, [])}
        return " ".join(f"{flag(name)} {show(value)}" for name, value in values.items())

    def admits(self, record: RequestMetrics) -> bool:
        outcomes = {
            record.status,
            record.finish_reason,
            "malformed" if record.malformed_tool_calls else None,
            "migrated" if record.attempts > 1 else None,
            "guarded" if record.guard_hits else None,
        }
        return (
            (self.since is None or record.started_at_ms >= self.since)
            and (self.until is None or record.started_at_ms < self.until)
            and (not self.model or record.model in self.model)
            and (not self.key or record.key_name in self.key)
            and (not self.outcome or not outcomes.isdisjoint(self.outcome))
        )


class Selection:
    """Fills the table `requests`, which has a column for each field of a metrics record."""

    def __init__(self, db: sqlite3.Connection, settings: SelectionSettings, *, replayed: bool) -> None:
        """Create the table. `replayed` says whether replayed requests count unless `--replayed` is given."""
        self._db, self._settings = db, settings
        self._replayed = settings.replayed or ("include" if replayed else "exclude")
        self._insert = f"INSERT OR IGNORE INTO requests VALUES ({', '.join('?' * len(COLUMNS))})"
        self.unreadable = 0
        self.left_out_replayed = False
        db.execute(f"CREATE TABLE requests ({', '.join(COLUMNS)}, UNIQUE (request_id))")

    async def load(self, cluster: Cluster) -> None:
        """Read each lane to its end. `until` cannot stop it early, as a request may end at any later time."""
        for lane in range(cluster.partitions(Topic.METRICS)):
            reader = Reader(cluster, Topic.METRICS, lane)
            async for messages in scan(reader, cluster, self._settings.since or 0):
                self._add(lane, messages)

    def rows(self) -> Iterator[Row]:
        for values in self._db.execute("SELECT * FROM requests ORDER BY started_at_ms, request_id"):
            row = dict(zip(COLUMNS, values, strict=True))
            yield row | {"replayed": bool(row["replayed"]), "guard_hits": loads(row["guard_hits"])}

    async def follow(self, cluster: Cluster) -> AsyncGenerator[list[Row], None]:
        """Yield new rows forever, from `since` or from now. An empty first batch signals readiness."""
        since, arrived = self._settings.since, asyncio.Queue[tuple[int, list[WholeRecord]] | Exception](1)

        async def forward(follower: Follower) -> None:
            try:
                async for messages in follower.fetched():
                    await arrived.put((follower.lane, messages))
            except Exception as error:
                await arrived.put(error)

        tasks = [asyncio.create_task(cluster.watch())]
        try:
            for lane in range(cluster.partitions(Topic.METRICS)):
                reader = Reader(cluster, Topic.METRICS, lane)
                follower = Follower(cluster, Topic.METRICS, lane)
                start = reader.end_offset() if since is None else reader.offset_at(since - CLOCK_SKEW_MS)
                await with_kafka_timeout(cluster, follower.seek(await with_kafka_timeout(cluster, start)))
                tasks.append(asyncio.create_task(forward(follower)))
            yield []
            while not isinstance(batch := await arrived.get(), Exception):
                yield self._add(*batch)
                forget = "DELETE FROM requests WHERE rowid < (SELECT max(rowid) FROM requests) - ?"
                self._db.execute(forget, (REMEMBERED_WHILE_FOLLOWING,))
            raise batch
        finally:
            for task in tasks:
                task.cancel()

    def _add(self, lane: int, messages: Iterable[WholeRecord]) -> list[Row]:
        """Insert the records that match the filters, and return the rows that are new."""
        new = []
        for message in messages:
            try:
                record = validate(RequestMetrics, decode(message.value))
                if self._wants(record):
                    row = record.model_dump()
                    values = (row | {"guard_hits": encode(record.guard_hits)}).values()
                    if self._db.execute(self._insert, list(values)).rowcount:
                        new.append(row)
            except (BadRecord, OverflowError) as error:
                self.unreadable += 1
                if self.unreadable <= MAX_WARNINGS:
                    print_stderr(
                        f"Skipping the metrics record at lane {lane}, offset {message.first}: {error}."
                    )
        return new

    def _wants(self, record: RequestMetrics) -> bool:
        if not self._settings.admits(record):
            return False
        if record.replayed and self._replayed == "exclude":
            self.left_out_replayed = True
        return self._replayed == "include" or record.replayed == (self._replayed == "only")
