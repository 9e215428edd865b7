"""A process's use of its cluster's database, through outages."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from prometheus_client import Gauge
from sqlalchemy import Connection

from tailrace_runtime.database.connection import Connections, DatabaseFailed, Work
from tailrace_runtime.database.identity import (
    Installation,
    WrongDatabase,
    check_is_own,
    database_url,
    find_installation,
    install,
    own_database,
)
from tailrace_runtime.errors import UserError
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.registry import Registry
from tailrace_runtime.kafka.scanning import with_kafka_timeout
from tailrace_runtime.service.lifecycle import Service
from tailrace_runtime.service.settings import DatabaseSettings
from tailrace_schemas.records.cluster import DATABASE_KEY, OwnDatabase

log = logging.getLogger("tailrace.database")
T = TypeVar("T")
P = ParamSpec("P")
TIMEOUT_S = 15
CHECK_INTERVAL_S, RETRY_INTERVAL_S = 2, 0.25
IMPORTING = "A gateway has yet to import what an earlier release stored."
UP = Gauge("tailrace_database_up", "1 while this process can use the database.")


class Database:
    """Runs transactions only while the database answers and is the cluster's own. Otherwise it fails fast."""

    def __init__(
        self,
        settings: DatabaseSettings,
        cluster: Cluster,
        registry: Registry,
        *,
        timeout_s: float | None = TIMEOUT_S,
        as_error: Callable[[str], Exception] = DatabaseFailed,
    ) -> None:
        """`as_error` makes the exception that callers get for a problem."""
        self._settings, self._cluster, self._registry = settings, cluster, registry
        self._timeout_s, self._as_error = timeout_s, as_error
        self._connections: Connections | None = None
        self._installation: Installation | None = None
        self._failure: str | None = "The database has not been reached yet."
        self._failed_at = time.monotonic()

    @property
    def connections(self) -> Connections:
        assert self._connections is not None
        return self._connections

    @property
    def installation(self) -> Installation:
        """Return the database's description as of the last check."""
        if self._installation is None:
            raise self._as_error(self.problem or "")
        return self._installation

    @property
    def problem(self) -> str | None:
        return self._failure or (IMPORTING if self.awaits_import else None)

    @property
    def awaits_import(self) -> bool:
        found, cluster = self._installation, self._cluster
        return bool(found and cluster.retired and found.imported_from != cluster.name)

    @property
    def down_s(self) -> float:
        """Return for how long the database has been failing, or 0."""
        return time.monotonic() - self._failed_at + 0.001 if self._failure else 0

    def check_usable(self) -> None:
        if problem := self.problem:
            raise self._as_error(problem)

    async def read(self, work: Work[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._run(lambda connection: work(connection, *args, **kwargs), writes=False)

    async def write(self, work: Work[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Run `work` in a transaction. After an error, that may or may not have been committed."""
        return await self._run(lambda connection: work(connection, *args, **kwargs), writes=True)

    async def join(self, service: Service) -> None:
        """Start using the database in a service, which goes on without it while it is down."""
        self._connections = Connections(database_url(self._settings, self._cluster, self._registry))
        service.on_exit(self._connections.close)
        UP.set_function(lambda: self._failure is None)
        await self._check_once()
        service.spawn(self._keep_checking())

    async def open(self) -> None:
        """Start using the database in a command. Afterwards, call `aclose`, even after an error."""
        await with_kafka_timeout(self._cluster, self._registry.refresh())
        if not self._registry.get(DATABASE_KEY, OwnDatabase):
            raise UserError("This cluster has no database yet. Start its gateway or its pipeline first.")
        self._connections = Connections(database_url(self._settings, self._cluster, self._registry))
        self._installation = await self._verify(await find_installation(self._connections))
        self._failure = None
        self.check_usable()

    async def aclose(self) -> None:
        if self._connections:
            await self._connections.close()

    async def refresh(self) -> None:
        """Read the database's description again, and check that it is the cluster's own."""
        found = await find_installation(self.connections, TIMEOUT_S)
        own = self._registry.get(DATABASE_KEY, OwnDatabase)
        if not (found and own and self._installation and found.database_id == own.id):
            await self._registry.refresh()
            found = await self._verify(await find_installation(self.connections, TIMEOUT_S))
            if (mine := own_database(found, self.connections, self._cluster)).sqlite_path:
                await self._note_path(mine)
        if self._failure and self._installation:
            log.info("The database is back")
        self._installation, self._failure = found, None

    async def _verify(self, found: Installation | None) -> Installation:
        connections, cluster = self.connections, self._cluster
        check_is_own(found, connections.name, cluster, self._registry)
        found = await install(connections, cluster)
        await self._registry.claim(DATABASE_KEY, own_database(found, connections, cluster))
        check_is_own(found, connections.name, cluster, self._registry)
        return found

    async def _note_path(self, mine: OwnDatabase) -> None:
        """Tell commands where the SQLite file is now, in case its folder was moved."""
        own = self._registry.get(DATABASE_KEY, OwnDatabase)
        if own and own.id == mine.id and own.sqlite_path != mine.sqlite_path:
            await self._registry.replace(
                DATABASE_KEY, own.model_copy(update={"sqlite_path": mine.sqlite_path})
            )

    async def _keep_checking(self) -> None:
        checked_at = time.monotonic()
        while True:
            await asyncio.sleep(RETRY_INTERVAL_S)
            if self.problem or time.monotonic() - checked_at > CHECK_INTERVAL_S:
                await self._check_once()
                checked_at = time.monotonic()

    async def _check_once(self) -> None:
        """Raise, and so end the service, for a problem that only another --database-url can solve."""
        try:
            await self.refresh()
        except DatabaseFailed as error:
            if error.is_misconfigured and not self._installation:
                raise
            self._note_failure(error)
        except WrongDatabase as error:
            own = self._registry.get(DATABASE_KEY, OwnDatabase)
            # If this URL led to the right database before, it may do so again.
            if not (own and self._installation and own.id == self._installation.database_id):
                raise
            self._note_failure(error)

    async def _run(self, work: Callable[[Connection], T], *, writes: bool) -> T:
        self.check_usable()
        try:
            return await self.connections.run(work, writes=writes, timeout_s=self._timeout_s)
        except DatabaseFailed as error:
            self._note_failure(error)
            raise self._as_error(str(error)) from None

    def _note_failure(self, error: UserError) -> None:
        if self._failure is None:
            self._failed_at = time.monotonic()
        if self._failure != str(error):
            log.error("%s", error)
        self._failure = str(error)
