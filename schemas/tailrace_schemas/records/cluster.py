"""The `cluster` topic: what a cluster remembers about itself. It is compacted."""

from pydantic import Field

from tailrace_schemas.base import Model, Record

DATABASE_KEY, RETENTION_KEY, TRIM_POINTS_KEY = "database", "retention", "trim-points"
TRIM_REQUEST_PREFIX = "trim/"
# These keys tell a process that cannot reach the database that it has teams, and which have had a budget.
TEAMS_KEY, BUDGET_PREFIX = "teams", "budget/"


class ClusterRecord(Record):
    epoch: int = Field(default=0, description="Of a key's records, the first with the highest epoch counts.")


class OwnDatabase(ClusterRecord):
    """Names the cluster's database. Its key is `database`."""

    id: str
    sqlite_path: str | None = Field(default=None, description="Its file, if Kafka is on the same machine.")
    has_imported: bool = Field(
        default=False, description="The topics of earlier releases have been imported."
    )


class Retention(ClusterRecord):
    """How long the log keeps streams. Its key is `retention`."""

    retention_ms: int = Field(description="A stream is trimmed this long after its end.")
    backstop_ms: int = Field(description="The topics' own `retention.ms`.")
    segment_ms: int = Field(description="The topics' own `segment.ms`.")


class TrimPoint(Model):
    t: float
    offsets: dict[str, int] = Field(description="By `TOPIC/LANE`: nothing below was needed at that time.")


class TrimPoints(ClusterRecord):
    """Where the lanes are to be trimmed once the retention has passed. Its key is `trim-points`."""

    points: list[TrimPoint] = Field(default=[])


class TrimTarget(Model):
    offset: int = Field(description="The records below this offset must go.")
    until_ms: float = Field(description="So must those up to this time, which may share their segment.")


class TrimRequest(ClusterRecord):
    """Asks for lanes to be trimmed without waiting for the retention. Its key is `trim/TOKEN`."""

    lanes: dict[str, TrimTarget] = Field(description="By `TOPIC/LANE`.")
