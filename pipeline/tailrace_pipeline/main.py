"""A pipeline worker's process: runs the Faust app, and whichever lanes its consumer group gives it."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from tailrace_pipeline.core.stream import Stream
from tailrace_pipeline.faust.app import FaustApp
from tailrace_pipeline.ledger.budgets import Budgets
from tailrace_pipeline.ledger.open_rows import OpenRows
from tailrace_pipeline.topology import add_topology
from tailrace_pipeline.trimming.trimmer import Trimmer
from tailrace_pipeline.usage import UsageAgent
from tailrace_pipeline.worker import instruments
from tailrace_pipeline.worker.checks import Checks
from tailrace_pipeline.worker.lane import LaneRunner, WorkerParts
from tailrace_pipeline.worker.outputs import Outputs
from tailrace_pipeline.worker.published import Published
from tailrace_pipeline.worker.results import ResultWriter
from tailrace_pipeline.worker.watchdog import StreamWatchdog
from tailrace_runtime.database.database import Database
from tailrace_runtime.kafka.admin import join_cluster
from tailrace_runtime.kafka.cluster import STUCK_AFTER_S, Cluster
from tailrace_runtime.kafka.registry import Registry
from tailrace_runtime.kafka.retention import retention_of, settle_retention
from tailrace_runtime.kafka.topics import Topic, topics_of
from tailrace_runtime.kafka.writer import Writer
from tailrace_runtime.membership.heartbeats import Presence
from tailrace_runtime.membership.locks import ProcessLock
from tailrace_runtime.service import tracing
from tailrace_runtime.service.lifecycle import Service
from tailrace_runtime.service.metrics import BACKLOG, LAG
from tailrace_runtime.service.settings import PipelineSettings
from tailrace_runtime.service.status import serve_status
from tailrace_runtime.stages.registry import installed_stages
from tailrace_schemas.records.heartbeats import STAGES

log = logging.getLogger("tailrace.pipeline")
SUPERVISE_INTERVAL_S = 0.25
HAND_OVER_TIMEOUT_S = 2
# The worker exits if Faust fetches nothing for this long while Kafka answers the worker's other clients.
CUT_OFF_S = 60
# A result may have hundreds of megabytes.
RESULT_TIMEOUT_S = 60


async def serve(service: Service, settings: PipelineSettings) -> None:
    tracing.start(service, "pipeline")
    worker: Worker | None = None
    async with serve_status(settings, lambda: worker.why_not_ready() if worker else "waiting for Kafka"):
        cluster = Cluster(settings, topics_of("pipeline"))
        await join_cluster(service, cluster)
        # Snapshots have their own writer, since they are large and would delay tokens in Faust's producer.
        writer = Writer(cluster)
        service.spawn(writer.run())
        registry = Registry(cluster, writer)
        await settle_retention(cluster, registry)
        service.spawn(registry.keep_refreshing())
        database = Database(settings, cluster, registry, timeout_s=RESULT_TIMEOUT_S)
        await database.join(service)
        worker = Worker(service, settings, cluster, registry, writer, database)
        await worker.run()


class Worker:
    def __init__(
        self,
        service: Service,
        settings: PipelineSettings,
        cluster: Cluster,
        registry: Registry,
        snapshot_writer: Writer,
        database: Database,
    ) -> None:
        self._service, self._settings, self._cluster = service, settings, cluster
        self._lock = ProcessLock(settings, "pipeline")
        self._instance_id = self._lock.inherited or f"tailrace-{secrets.token_hex(8)}"
        member_id = self._instance_id if settings.static_membership else None
        self._app = app = FaustApp(cluster, member_id)
        writer = Writer(cluster, app.producer)
        self._outputs = Outputs(writer, ResultWriter(database), retention_of(registry).backstop_ms)
        self._presence = Presence(service, cluster, "pipeline")
        checks = Checks(writer, self._presence.roster)
        budgets = Budgets(database, writer, self._streams, lambda: len(self._lanes) / cluster.lanes)
        self._lanes: dict[int, LaneRunner] = {}
        open_rows = OpenRows(database, self._streams, self._lanes)
        self._shared = WorkerParts(
            cluster, registry, Published(cluster), self._outputs, snapshot_writer, checks, budgets, open_rows
        )
        self._usage = UsageAgent(cluster, database, member_id, lambda: self._open_streams() > 0)
        service.on_exit(checks.answerer.close)
        self._trimmer = Trimmer(cluster, registry, snapshot_writer, self._presence)
        # Revoked lanes stay here until it is clear that a successor can find their open streams.
        self._revoked: dict[int, LaneRunner] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._joined = False
        self._paused_at: float | None = None
        add_topology(app, cluster.names[Topic.TOKENS], self._lanes, self._outputs, service.crash)

    def why_not_ready(self) -> str | None:
        if self._service.stopping.is_set():
            return "draining"
        if not self._joined:
            return self._presence.clock.problem or "joining its consumer group"
        return self._presence.heartbeat_problem() or self._why_stuck()

    async def run(self) -> None:
        service, outputs = self._service, self._outputs
        service.spawn(outputs.results.run())
        BACKLOG.set_function(lambda: outputs.writer.backlog)
        instruments.OPEN_STREAMS.set_function(self._open_streams)
        instruments.LANES.set_function(lambda: len(self._lanes))
        self._presence.listeners.append(self._shared.published.on_heartbeat)
        await self._presence.start(self._describe)
        for job in (self._trimmer.run(), self._shared.budgets.run(), self._shared.open_rows.run()):
            service.spawn(job)
        work = (outputs.writer.run(), self._app.run(self._pause, self._on_assigned), self._exit_if_cut_off())
        need_faust = [service.spawn(job) for job in (*work, self._count_usage())]
        await service.until_stopped()
        await self._pause()
        await self._presence.leave()
        for task in need_faust:
            task.cancel()
        self._lock.release()
        await asyncio.gather(self._app.stop(), self._usage.stop())

    async def _count_usage(self) -> None:
        """Start once the lanes of `tokens` have been taken, since streams wait for those."""
        while not self._joined:
            await asyncio.sleep(SUPERVISE_INTERVAL_S)
        await self._usage.run()

    def _why_stuck(self) -> str | None:
        return self._cluster.problem(Topic.TOKENS) or self._outputs.why_stuck() or self._why_not_fetching()

    def _why_not_fetching(self) -> str | None:
        name = self._cluster.names[Topic.TOKENS]
        if self._paused_at is not None and time.monotonic() - self._paused_at > STUCK_AFTER_S:
            return f"waiting for its consumer group to deal out {name}"
        for number, lane in self._lanes.items():
            if reason := lane.why_waiting():
                return reason
            if self._paused_at is None and lane.seeker.faust.silent_s > STUCK_AFTER_S:
                return self._cluster.problem(Topic.TOKENS, number) or f"cannot read {name}: no answer"
        return None

    async def _exit_if_cut_off(self) -> None:
        """Raise if Faust stays stuck. It never rediscovers brokers, nor resumes an interrupted rebalance."""
        seconds = 0
        while seconds < CUT_OFF_S:
            await asyncio.sleep(1)
            stuck = self._app.is_rebalancing or any(
                lane.seeker.faust.silent_s > STUCK_AFTER_S and not self._cluster.problem(Topic.TOKENS, number)
                for number, lane in self._lanes.items()
            )
            is_kafka_failing = self._presence.heartbeat_problem() or self._outputs.why_stuck()
            seconds = seconds + 1 if stuck and not is_kafka_failing else 0
        raise RuntimeError(f"Faust has fetched nothing for {CUT_OFF_S} s, although Kafka answers.")

    def _streams(self) -> Iterator[Stream]:
        for lane in self._lanes.values():
            yield from lane.state.streams.values()

    def _open_streams(self) -> int:
        return sum(len(lane.state.streams) for lane in self._lanes.values())

    def _describe(self) -> dict[str, Any]:
        return {
            "lanes": sorted(self._lanes),
            "streams": self._open_streams(),
            "features": [STAGES, *(f"stage:{name}" for name in installed_stages())],
            "stuck": self._why_stuck(),
            "checkpoints": [lane.last_checkpoint for lane in self._lanes.values() if lane.last_checkpoint],
            "cannot_trim": self._trimmer.refusal,
        }

    async def _on_assigned(self, numbers: set[int]) -> None:
        await self._pause()
        if self._service.stopping.is_set():
            return
        self._update_lanes(numbers)
        # A worker without lanes leaves no id for its successor, which should trigger a rebalance.
        self._lock.note(self._instance_id if self._lanes else "")
        work = [self._supervise(), self._checkpoint(), *(lane.run() for lane in self._lanes.values())]
        work += [self._check_revoked(lane) for lane in self._revoked.values()]
        self._tasks = [self._service.spawn(job) for job in work]
        self._joined, self._paused_at = True, None
        self._presence.announce()
        log.info("Pipeline has lanes %s", sorted(self._lanes))

    async def _pause(self) -> None:
        """Stop every lane and write its checkpoint. Keep its state, since most lanes are assigned again."""
        tasks, self._tasks = self._tasks, []
        if not tasks:
            return
        self._paused_at = time.monotonic()
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(HAND_OVER_TIMEOUT_S):
                await asyncio.gather(*(lane.checkpoint() for lane in self._lanes.values()))

    def _update_lanes(self, numbers: set[int]) -> None:
        for number in self._lanes.keys() - numbers:
            self._revoked[number] = self._lanes.pop(number)
            LAG.remove(Topic.TOKENS, number)
        for number in sorted(numbers):
            faust = self._app.lane(number)
            watchdog = StreamWatchdog(self._settings, self._presence.roster)
            existing = self._lanes.get(number) or self._revoked.pop(number, None)
            self._lanes[number] = lane = existing or LaneRunner(number, self._shared, watchdog, faust)
            lane.seeker.faust = faust
            LAG.labels(Topic.TOKENS, number).set_function(partial(getattr, lane, "lag"))

    async def _check_revoked(self, lane: LaneRunner) -> None:
        """Fail the lane's streams if its topic was deleted, since no other worker then knows of them."""
        if lane.state.streams:
            await lane.check_log()
        del self._revoked[lane.number]

    async def _supervise(self) -> None:
        while True:
            await asyncio.sleep(SUPERVISE_INTERVAL_S)
            await self._outputs.wait_for_capacity()
            for lane in self._lanes.values():
                if lane.running:
                    lane.supervise()

    async def _checkpoint(self) -> None:
        while True:
            await asyncio.sleep(SUPERVISE_INTERVAL_S)
            for lane in self._lanes.values():
                if lane.checkpoint_due:
                    await lane.checkpoint()
