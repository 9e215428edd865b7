"""The model names for which work may wait. Any other is a mistake, which should fail at once."""

import asyncio
import contextlib
from collections.abc import Container, Iterable

from sqlalchemy import Connection, select

from tailrace_gateway.errors import ApiError
from tailrace_gateway.routing.routes import Routes
from tailrace_runtime.database.database import Database
from tailrace_runtime.database.statements import insert_new
from tailrace_runtime.database.tables import served_models
from tailrace_schemas.records.heartbeats import Heartbeat

STORE_INTERVAL_S = 0.25


class ModelNames:
    def __init__(self, database: Database, named_by_flag: Iterable[str], routes: Routes) -> None:
        self._database, self.routes = database, routes
        self._served: set[str] = set()
        self._stored: set[str] = set()
        self._models = set(named_by_flag)
        self.is_loaded = False

    @property
    def known(self) -> set[str]:
        return self._models | self.routes.by_name.keys()

    def knows(self, model: str | None, allowed: Container[str] | None) -> bool:
        is_known = model in self._models or model in self.routes.by_name
        return is_known and (allowed is None or model in allowed)

    def on_heartbeat(self, beat: Heartbeat) -> None:
        if beat.role == "engine":
            self._served.update(beat.names)
            self._models.update(beat.names)

    async def run(self) -> None:
        while True:
            with contextlib.suppress(ApiError):
                if (new := self._served - self._stored) or not self.is_loaded:
                    self._stored = await self._database.write(add_served_models, new)
                    self._models |= self._stored
                    self.is_loaded = True
            await asyncio.sleep(STORE_INTERVAL_S)


def add_served_models(connection: Connection, names: Iterable[str]) -> set[str]:
    """Add names, and return all that have ever been served."""
    insert_new(connection, served_models, [{"name": name} for name in sorted(names) if "\0" not in name])
    return {*names, *connection.scalars(select(served_models.c.name))}
