"""A Kafka connection and a scratch database, for the commands that read topics."""

import contextlib
import logging
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import AbstractAsyncContextManager

from tailrace_runtime.errors import UserError
from tailrace_runtime.kafka.admin import open_cluster
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.service.settings import KafkaSettings

# Only the services, and commands that create topics, have a use for these.
CREATION_OPTIONS = (
    *("lanes", "replication_factor", "max_unsent_bytes"),
    *("retention_hours", "metrics_retention_hours", "store_retention_hours"),
    *("retention_minutes", "metrics_retention_minutes", "store_retention_minutes"),
)


def connect(
    settings: KafkaSettings, topics: Iterable[Topic], *, create: bool = False
) -> AbstractAsyncContextManager[Cluster]:
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    return open_cluster(settings, topics, create=create)


@contextlib.contextmanager
def scratch() -> Iterator[sqlite3.Connection]:
    """Open a database in an unnamed temporary file, for data that may not fit in memory."""
    with contextlib.closing(sqlite3.connect("")) as db:
        db.execute("PRAGMA journal_mode = OFF")
        try:
            yield db
        except sqlite3.OperationalError as error:
            raise UserError(f"Cannot use a temporary file ({error}); TMPDIR says where it goes.") from None
