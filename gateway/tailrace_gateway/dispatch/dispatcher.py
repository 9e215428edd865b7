"""A dispatcher, which runs the lanes that its consumer group assigns to it and reports its backlog."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from typing import Any

from prometheus_client import Gauge

from tailrace_gateway.dispatch.context import DispatchContext
from tailrace_gateway.dispatch.lane import QueueLane
from tailrace_gateway.dispatch.limiter import NO_MODEL
from tailrace_gateway.dispatch.retries import first_of
from tailrace_gateway.dispatch.topics import QueueTopics
from tailrace_runtime.kafka.group import Membership
from tailrace_runtime.kafka.topics import Topic, group_id
from tailrace_runtime.membership.heartbeats import Presence
from tailrace_runtime.service.lifecycle import Service
from tailrace_schemas.records.heartbeats import QUEUE, BacklogSize

log = logging.getLogger("tailrace.dispatcher")
TICK_S = 0.1
STOP_S = 5
BACKLOG = Gauge("tailrace_queue_backlog", "Queued requests that have not ended.", ["model"])


class Dispatcher:
    def __init__(self, service: Service, presence: Presence, context: DispatchContext) -> None:
        self._service, self._presence, self._context, self._names = service, presence, context, context.names
        self._topics = QueueTopics(context.cluster, context.keyring)
        group = group_id(service.settings, "dispatcher")
        self._membership = Membership(context.cluster, group, Topic.QUEUE, self._assign)
        self._lanes: dict[int, tuple[QueueLane, asyncio.Task[None]]] = {}
        self._in_group: asyncio.Task[None] | None = None
        presence.listeners.append(self._names.on_heartbeat)

    def why_not_ready(self) -> str | None:
        return self._presence.heartbeat_problem() or self._why_idle()

    async def start(self) -> None:
        self._service.spawn(self._topics.run())
        self._service.spawn(self._tick())
        self._in_group = self._service.spawn(self._run_in_group())

    async def stop(self) -> None:
        tasks = [task for _, task in self._lanes.values()] + ([self._in_group] if self._in_group else [])
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=STOP_S)

    def _why_idle(self) -> str | None:
        return self._topics.why_disabled() or self._membership.problem

    async def _run_in_group(self) -> None:
        if reason := self._topics.why_disabled():
            log.warning("The queue is %s; `tailrace topics` prints what it needs", reason)
        while self._topics.why_disabled():
            await asyncio.sleep(TICK_S)
        # Load the names first, or a waiting request could fail because its model's engines are down.
        offset = await self._names.load()
        self._service.spawn(self._names.follow(offset))
        self._service.spawn(self._names.keep_storing())
        clock = self._presence.clock
        while True:
            await first_of(self._membership.run(), _until(lambda: bool(clock.problem)))
            # The other dispatchers get this one's lanes for as long as its clock is wrong.
            self._assign(set())
            await _until(lambda: not clock.problem)

    def _assign(self, numbers: set[int]) -> None:
        for number in self._lanes.keys() - numbers:
            _, task = self._lanes.pop(number)
            task.cancel()
        for number in numbers - self._lanes.keys():
            lane = QueueLane(self._context, number, self._topics.submitters)
            self._lanes[number] = lane, self._service.spawn(lane.run())
        log.info("Lanes of the queue: %s", sorted(numbers))

    async def _tick(self) -> None:
        announced = None
        while True:
            self._context.limiter.admit_all()
            # Gateways queue responses only after a dispatcher has announced that it accepts them.
            if (state := (self._why_idle() is None, len(self._names.known))) != announced:
                announced = state
                self._presence.announce()
            await asyncio.sleep(TICK_S)

    def describe(self) -> dict[str, Any]:
        counts = self._context.unfinished()
        for lane, _ in self._lanes.values():
            for source, _ in lane.submissions.values():
                counts[source.key_name, NO_MODEL] += source.unread
        by_model: Counter[str] = Counter()
        for (_, model), requests in counts.items():
            by_model[model] += requests
        for model in (NO_MODEL, *self._names.known):
            BACKLOG.labels(model).set(by_model[model])
        return {
            "features": [] if self._why_idle() else [QUEUE],
            "names": sorted(self._names.known),
            "backlog": [
                BacklogSize(key_name=name, model=model, requests=n) for (name, model), n in (+counts).items()
            ],
        }


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():
        await asyncio.sleep(TICK_S)
