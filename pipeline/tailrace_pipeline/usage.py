"""Runs the usage agent. It has a Faust app and a consumer group of its own, so it never holds up `tokens`."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial

from tailrace_pipeline.faust.app import FaustApp
from tailrace_pipeline.ledger.usage_lane import UsageLane
from tailrace_pipeline.topology import add_usage_topology
from tailrace_runtime.database.database import Database
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.service.metrics import LAG

log = logging.getLogger("tailrace.pipeline")
RESTART_AFTER_S = 10


class UsageAgent:
    def __init__(
        self, cluster: Cluster, database: Database, instance_id: str | None, has_streams: Callable[[], bool]
    ) -> None:
        self._cluster, self._database, self._instance_id = cluster, database, instance_id
        self._has_streams = has_streams
        self._app: FaustApp | None = None
        self._lanes: dict[int, UsageLane] = {}
        self._tasks: list[asyncio.Task[None]] = []

    async def run(self) -> None:
        """Start the app again after any failure, since streams do not depend on it."""
        while True:
            try:
                await self._run_app()
            except* Exception as errors:
                log.error("Usage is not being counted: %s", errors.exceptions[0], exc_info=errors)
            await self.stop()
            await asyncio.sleep(RESTART_AFTER_S)

    async def stop(self) -> None:
        await self._on_revoked()
        if app := self._app:
            self._app = None
            await app.stop()

    async def _run_app(self) -> None:
        self._app = app = FaustApp(self._cluster, self._instance_id, Topic.METRICS)
        add_usage_topology(app, self._cluster.names[Topic.METRICS], self._lanes, self._has_streams)
        async with asyncio.TaskGroup() as group:
            group.create_task(app.run(self._on_revoked, partial(self._on_assigned, app, group)))

    async def _on_assigned(self, app: FaustApp, group: asyncio.TaskGroup, numbers: set[int]) -> None:
        await self._on_revoked()
        for number in numbers if app is self._app else ():
            lane = self._lanes[number] = UsageLane(self._cluster, self._database, number, app.lane(number))
            self._tasks += [group.create_task(lane.follow()), group.create_task(lane.save())]
            LAG.labels(Topic.METRICS, number).set_function(partial(getattr, lane, "lag"))

    async def _on_revoked(self) -> None:
        while self._tasks:
            self._tasks.pop().cancel()
        while self._lanes:
            LAG.remove(Topic.METRICS, self._lanes.popitem()[0])
