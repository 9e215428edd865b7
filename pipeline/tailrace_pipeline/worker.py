"""A pipeline worker's process: runs whichever lanes its consumer group gives it."""

import asyncio
import contextlib
import logging
from typing import Any

from tailrace_pipeline import instruments
from tailrace_pipeline.group import Group
from tailrace_pipeline.runner import LaneRunner, Shared
from tailrace_pipeline.supervisor import Supervisor
from tailrace_pipeline.vocabularies import Vocabularies
from tailrace_runtime.instruments import BACKLOG, LAG
from tailrace_runtime.kafka.admin import open_cluster
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.kafka.writer import Writer
from tailrace_runtime.presence import Presence
from tailrace_runtime.service import Service
from tailrace_runtime.settings import PipelineSettings
from tailrace_runtime.status import serve_status
from tailrace_schemas.heartbeats import Heartbeat

log = logging.getLogger("tailrace.pipeline")
SUPERVISE_INTERVAL_S = 0.25
HAND_OVER_TIMEOUT_S = 2


async def serve(service: Service, settings: PipelineSettings) -> None:
    worker: Worker | None = None
    async with serve_status(settings, lambda: worker.why_not_ready() if worker else "waiting for Kafka"):
        worker = Worker(service, settings, await open_cluster(settings, "pipeline"))
        await worker.run()


class Worker:
    def __init__(self, service: Service, settings: PipelineSettings, cluster: Cluster) -> None:
        self._service, self._settings = service, settings
        self._group = Group(settings, lambda batch: batch.runner.process(batch), self._pause, self._resume)
        self._shared = Shared(cluster, self._group, Vocabularies(cluster), Writer(cluster), Writer(cluster))
        self._presence = Presence(service, cluster, "pipeline")
        self._runners: dict[int, LaneRunner] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._joined = False

    def why_not_ready(self) -> str | None:
        if self._service.stopping.is_set():
            return "draining"
        if not self._joined:
            return "joining its consumer group"
        return None if self._presence.roster.hearing else "Kafka is not answering"

    async def run(self) -> None:
        service, shared = self._service, self._shared
        service.spawn(shared.writer.run())
        service.spawn(shared.bulk_writer.run())
        BACKLOG.set_function(lambda: shared.writer.backlog)
        instruments.OPEN_STREAMS.set_function(self._open_streams)
        instruments.LANES.set_function(lambda: len(self._runners))
        self._presence.listeners.append(self._on_beat)
        await self._presence.start(self._describe)
        watchdog = service.spawn(self._group.watch())
        service.spawn(self._group.start())
        await service.until_stopped()
        watchdog.cancel()
        await self._pause()
        await self._presence.leave()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._group.stop(), 5)

    def _open_streams(self) -> int:
        return sum(len(runner.lane.streams) for runner in self._runners.values())

    def _describe(self) -> dict[str, Any]:
        return {"lanes": sorted(self._runners), "streams": self._open_streams()}

    def _on_beat(self, beat: Heartbeat) -> None:
        if beat.model_hash:
            self._shared.vocabularies.want(beat.model_hash)

    async def _pause(self) -> None:
        """Stops every lane and leaves a checkpoint. Their state is kept, as most come back."""
        tasks, self._tasks = self._tasks, []
        if not tasks:
            return
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(HAND_OVER_TIMEOUT_S):
                await asyncio.gather(*(runner.checkpoint() for runner in self._runners.values()))

    async def _resume(self, lanes: set[int]) -> None:
        await self._pause()
        if self._service.stopping.is_set():
            return
        for number in self._runners.keys() - lanes:
            del self._runners[number]
            LAG.remove(Topic.TOKENS, number)
        for number in lanes - self._runners.keys():
            self._add_runner(number)
        work = [self._supervise(), self._checkpoint(), *(runner.run() for runner in self._runners.values())]
        self._tasks = [self._service.spawn(job) for job in work]
        self._joined = True
        self._presence.announce()
        log.info("Pipeline has lanes %s", sorted(lanes))

    def _add_runner(self, number: int) -> None:
        supervisor = Supervisor(self._settings, self._presence.roster)
        runner = self._runners[number] = LaneRunner(number, self._shared, supervisor)
        LAG.labels(Topic.TOKENS, number).set_function(lambda: runner.reader.lag)

    async def _supervise(self) -> None:
        while True:
            await asyncio.sleep(SUPERVISE_INTERVAL_S)
            await self._shared.writer.room()
            for runner in self._runners.values():
                if runner.running:
                    runner.supervise()

    async def _checkpoint(self) -> None:
        while True:
            await asyncio.sleep(SUPERVISE_INTERVAL_S)
            for runner in self._runners.values():
                if runner.checkpoint_due:
                    await runner.checkpoint()
