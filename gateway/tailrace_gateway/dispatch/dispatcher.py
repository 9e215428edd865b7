"""A dispatcher, which runs its share of the queue's lanes and reports its backlog."""

import asyncio
import contextlib
import logging
from collections import Counter
from typing import Any

from prometheus_client import Gauge
from sqlalchemy import select

from tailrace_gateway.dispatch.context import DispatchContext
from tailrace_gateway.dispatch.lane import QueueLane
from tailrace_gateway.dispatch.limiter import NO_MODEL
from tailrace_gateway.dispatch.topics import QueueTopics
from tailrace_gateway.errors import ApiError
from tailrace_gateway.storage.work import BATCH_LANES, GENERAL_LANES
from tailrace_runtime.database.queries import all_rows
from tailrace_runtime.database.tables import leases
from tailrace_runtime.membership.heartbeats import Presence
from tailrace_runtime.service.lifecycle import Service
from tailrace_schemas.records.heartbeats import BATCHES, QUEUE, BacklogSize

log = logging.getLogger("tailrace.dispatcher")
TICK_S = 0.1
POLL_INTERVAL_S = 0.2
STOP_S = 5
# A dispatcher that has not reached the database for this long lets the others have its lanes.
DATABASE_GRACE_S = 5
BACKLOG = Gauge(
    "tailrace_queue_backlog",
    "Queued requests that have not ended. The model is empty for paused work and unread submissions. "
    "A route's work counts under each of its targets.",
    ["model"],
)
_READ_LEASES = select(leases.c.lane, leases.c.epoch, leases.c.version)


class Dispatcher:
    def __init__(self, service: Service, presence: Presence, context: DispatchContext) -> None:
        self._service, self._presence, self._context, self._names = service, presence, context, context.names
        self._topics = QueueTopics(context.cluster, context.keyring)
        self._lanes: dict[int, tuple[QueueLane, asyncio.Task[None]]] = {}
        self._tasks: list[asyncio.Task[None]] = []
        presence.listeners.append(self._names.on_heartbeat)

    def why_not_ready(self) -> str | None:
        store = self._context.store
        why_no_batches = store.problem if store.is_set_up else None
        return self._presence.heartbeat_problem() or self._why_idle() or why_no_batches

    def start(self) -> None:
        work = (self._topics.run(), self._names.run(), self._tick(), self._poll())
        self._tasks = [self._service.spawn(job) for job in work]

    async def stop(self) -> None:
        tasks = [*self._tasks, *(task for _, task in self._lanes.values())]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=STOP_S)

    def _why_idle(self) -> str | None:
        database = self._context.database
        # Without the stored names, a waiting request could fail because its model's engines are down.
        if not self._names.is_loaded or database.down_s > DATABASE_GRACE_S:
            return database.problem or "reading the database"
        return self._presence.clock.problem

    def _features(self) -> list[str]:
        if self._why_idle():
            return []
        return [QUEUE] if self._context.store.problem else [QUEUE, BATCHES]

    def _own_lanes(self) -> set[int]:
        """Deal the lanes out among the dispatchers that can run them. Each comes to the same result."""
        own, dispatchers = set[int](), self._presence.roster.alive("dispatcher")
        for feature, lanes in ((QUEUE, GENERAL_LANES), (BATCHES, BATCH_LANES)):
            able = sorted(beat.id for beat in dispatchers if feature in beat.features)
            if self._presence.id in able:
                own.update(lanes[able.index(self._presence.id) :: len(able)])
            elif not able:
                # Nobody could do better, as while the database is down.
                own.update(self._lanes.keys() & lanes)
        return set() if self._presence.clock.problem else own

    def _assign(self) -> None:
        numbers, before = self._own_lanes(), set(self._lanes)
        for number, (_, task) in list(self._lanes.items()):
            if number not in numbers or task.done():
                del self._lanes[number]
                task.cancel()
        # A dispatcher that is cut off from Kafka does not know that the others have taken it for dead.
        for number in sorted(numbers - self._lanes.keys()) if self._presence.roster.is_connected else ():
            lane = QueueLane(self._context, number, self._topics.submitters)
            self._lanes[number] = lane, self._service.spawn(lane.run())
        if self._lanes.keys() != before:
            log.info("Lanes of the queue: %s", sorted(self._lanes))

    async def _tick(self) -> None:
        announced = None
        while True:
            self._assign()
            self._context.limiter.admit_all()
            # Gateways queue responses only after a dispatcher has announced that it accepts them.
            if (state := (self._features(), len(self._names.known))) != announced:
                announced = state
                self._presence.announce()
            await asyncio.sleep(TICK_S)

    async def _poll(self) -> None:
        """Look for new work and lost leases in all lanes, with one query."""
        while True:
            await asyncio.sleep(POLL_INTERVAL_S)
            with contextlib.suppress(ApiError):
                for number, epoch, version in await self._context.database.read(all_rows, _READ_LEASES):
                    if number in self._lanes:
                        self._lanes[number][0].lease.notice(epoch, version)

    def describe(self) -> dict[str, Any]:
        counts = self._context.unfinished()
        for lane, _ in self._lanes.values():
            for source, _ in lane.submissions.values():
                counts[source.key_name, NO_MODEL] += source.unread
        by_model: Counter[str] = Counter()
        for (_, model), requests in counts.items():
            # Autoscalers watch served names, so a route's work counts under each of its targets.
            by_model.update(dict.fromkeys(self._names.routes.served_names(model), requests))
        for model in (NO_MODEL, *self._names.known):
            BACKLOG.labels(model).set(by_model[model])
        sizes = [BacklogSize(key_name=key, model=model, requests=n) for (key, model), n in (+counts).items()]
        return {"features": self._features(), "names": sorted(self._names.known), "backlog": sizes}
