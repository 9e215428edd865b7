"""Opens a cluster's database and file store, for the commands that use them."""

import contextlib
import logging
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import NamedTuple

from pydantic import Field

from tailrace.analytics.log import connect
from tailrace_gateway.errors import ApiError
from tailrace_gateway.storage.file_store import FileStore, WrongStore
from tailrace_runtime.database.connection import Connections
from tailrace_runtime.database.database import Database
from tailrace_runtime.database.identity import database_url
from tailrace_runtime.errors import UserError
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.outbox import Refused
from tailrace_runtime.kafka.registry import Registry
from tailrace_runtime.kafka.scanning import with_kafka_timeout
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.kafka.writer import Writer
from tailrace_runtime.service.settings import DatabaseSettings, FilesUrl


class StorageSettings(DatabaseSettings):
    kafka_wait: float = Field(default=15, gt=0, description="Seconds to wait for an answer from Kafka.")
    files_url: FilesUrl = Field(default=None, description="The file store (default: the gateways' own URL).")


class OpenStorage(NamedTuple):
    cluster: Cluster
    writer: Writer
    registry: Registry
    store: FileStore


@contextlib.asynccontextmanager
async def open_database(
    settings: DatabaseSettings, cluster: Cluster, registry: Registry | None = None
) -> AsyncIterator[Database]:
    """Without a `registry`, nothing is written to Kafka."""
    # The command prints its error itself.
    logging.getLogger("tailrace.database").setLevel(logging.CRITICAL)
    database = Database(settings, cluster, registry or Registry(cluster, Writer(cluster)), timeout_s=None)
    async with contextlib.aclosing(database):
        await database.open()
        yield database


@contextlib.asynccontextmanager
async def open_storage(settings: StorageSettings, topics: Iterable[Topic]) -> AsyncIterator[OpenStorage]:
    """Open all, and check that the file store is the cluster's own, if it has one."""
    async with connect(settings, topics) as cluster, Writer(cluster).running() as writer:
        registry = Registry(cluster, writer)
        async with open_database(settings, cluster, registry) as database:
            installed = database.installation
            if settings.files_url and not installed.has_files:
                raise UserError("This cluster has no file store yet. Start a gateway with --files-url first.")
            url = (settings.files_url or installed.files_url) if installed.has_files else None
            store = FileStore(url, database)
            with as_user_errors():
                if store.is_set_up:
                    await store.verify()
                yield OpenStorage(cluster, writer, registry, store)


@contextlib.asynccontextmanager
async def open_any_database(
    settings: DatabaseSettings, topics: Iterable[Topic]
) -> AsyncIterator[tuple[Cluster, Registry, Connections]]:
    """Open a database that need not be the cluster's own. The topics are created if this is a new cluster."""
    async with connect(settings, topics, create=True) as cluster, Writer(cluster).running() as writer:
        registry = Registry(cluster, writer)
        await with_kafka_timeout(cluster, registry.refresh())
        connections = Connections(database_url(settings, cluster, registry))
        try:
            with as_user_errors():
                yield cluster, registry, connections
        finally:
            await connections.close()


@contextlib.contextmanager
def as_user_errors() -> Iterator[None]:
    try:
        yield
    except WrongStore as wrong:
        raise UserError(wrong.advice) from None
    except ApiError:
        raise UserError("The file store failed. Run this again to finish.") from None
    except Refused as refusal:
        raise UserError(str(refusal)) from None
