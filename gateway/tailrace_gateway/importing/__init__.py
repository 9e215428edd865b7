"""Opens the database and the file store for work, after importing what earlier releases stored.

Every step of an import can be repeated, and the database is not used until the last has been committed. So an
import that is killed simply begins again.
"""

import asyncio
import logging

from tailrace_gateway.errors import ApiError
from tailrace_gateway.importing.files import open_store
from tailrace_gateway.importing.topics import empty_results, import_topics
from tailrace_gateway.storage.file_store import FileStore, WrongStore
from tailrace_runtime.database.connection import DatabaseFailed
from tailrace_runtime.database.identity import update_installation
from tailrace_runtime.errors import UserError
from tailrace_runtime.kafka.clients import TRANSIENT
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.registry import Registry
from tailrace_runtime.membership.heartbeats import Presence

log = logging.getLogger("tailrace.gateway")
POLL_INTERVAL_S = 0.1
CHECK_INTERVAL_S = 2


class StorageOpener:
    def __init__(self, cluster: Cluster, registry: Registry, presence: Presence, store: FileStore) -> None:
        self._cluster, self._registry, self._presence = cluster, registry, presence
        self._store, self._database = store, store.database
        self._is_opening, self._has_verified = True, False
        self._import_problem: str | None = None

    def why_opening(self) -> str | None:
        if not self._is_opening or self._database.down_s:
            return None
        if self._database.awaits_import:
            return self._import_problem or "importing what an earlier release stored"
        return "opening the file store"

    async def run(self) -> None:
        while self._database.problem:
            if self._database.awaits_import and not self._database.down_s and self._presence.is_leader:
                await self._import()
            await asyncio.sleep(POLL_INTERVAL_S)
        async with asyncio.TaskGroup() as tasks:
            if self._cluster.retired:
                tasks.create_task(empty_results(self._cluster, self._registry))
            problem = await self._watch_store()
        if problem:
            raise problem

    async def _import(self) -> None:
        try:
            await import_topics(self._cluster, self._database.connections)
            await self._database.refresh()
        except (UserError, *TRANSIENT) as error:
            if self._import_problem != (problem := f"cannot import what an earlier release stored: {error}"):
                log.error("This process %s", problem)
            self._import_problem = problem
            await asyncio.sleep(CHECK_INTERVAL_S)

    async def _watch_store(self) -> UserError | None:
        """Keep checking the store. Return an error only if it is the wrong one from the start."""
        while self._store.is_set_up:
            try:
                await self._check_store()
            except WrongStore as wrong:
                if not self._has_verified:
                    return UserError(wrong.advice)
            except (ApiError, DatabaseFailed):
                pass  # It has been logged.
            except UserError as error:
                if not self._has_verified:
                    return error
            self._is_opening = False
            await asyncio.sleep(CHECK_INTERVAL_S if self._has_verified else CHECK_INTERVAL_S / 4)
        self._is_opening = False
        return None

    async def _check_store(self) -> None:
        database, url = self._database, self._store.objects.url
        if not database.installation.has_files:
            await open_store(self._store)
        await self._store.verify()
        if not self._has_verified and database.installation.files_url != url:
            # Commands use this URL by default.
            await database.write(update_installation, files_url=url)
        self._has_verified = True
