"""An engine agent's process."""

import asyncio
import contextlib
import logging

from prometheus_client import Gauge

from tailrace_agents.agent import Agent
from tailrace_agents.backends import choose_backend
from tailrace_agents.backends.base import Backend
from tailrace_agents.backends.common import in_thread
from tailrace_agents.cache.reports import CacheReporter
from tailrace_agents.model_files import load_card, served_names
from tailrace_agents.model_files.versions import adapter_versions, model_version
from tailrace_agents.transport.crashes import CrashReporter
from tailrace_agents.transport.frames import FrameSender
from tailrace_agents.transport.reporter import LaneReporter
from tailrace_agents.transport.requests import RequestReader
from tailrace_runtime.errors import UserError
from tailrace_runtime.kafka.admin import join_cluster
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.topics import Topic, topics_of
from tailrace_runtime.kafka.writer import Writer
from tailrace_runtime.membership.clock_check import ClockCheck
from tailrace_runtime.membership.heartbeats import Presence
from tailrace_runtime.models.cards import PublishedCard
from tailrace_runtime.service.lifecycle import Service
from tailrace_runtime.service.metrics import BACKLOG, LAG
from tailrace_runtime.service.settings import EngineSettings
from tailrace_runtime.service.status import serve_status
from tailrace_schemas.records.heartbeats import Heartbeat

log = logging.getLogger("tailrace.engine")
RUNNING = Gauge("tailrace_engine_choices", "Choices that run or wait in this engine.")
HELD = Gauge("tailrace_engine_held_choices", "Choices that wait for their turn in this engine.")


async def serve(service: Service, settings: EngineSettings, crash_reporter: CrashReporter) -> None:
    name, backend_class = choose_backend(settings)
    service.spawn(crash_reporter.publish_predecessors())
    await Engine(service, settings.model_copy(update={"engine": name}), crash_reporter).run(backend_class)


class Engine:
    def __init__(self, service: Service, settings: EngineSettings, crash_reporter: CrashReporter) -> None:
        self._service, self._settings, self._crash_reporter = service, settings, crash_reporter
        self._phase: str | None = "loading the model"
        self._clock: ClockCheck | None = None

    async def run(self, backend_class: type[Backend]) -> None:
        service, settings = self._service, self._settings
        async with serve_status(settings, self._why_not_ready):
            card = await asyncio.to_thread(load_card, settings)
            if card.pooler and settings.role != "both":
                raise UserError(f"--role needs a model that generates, and {settings.model} does not.")
            names = await asyncio.to_thread(served_names, settings)
            self._phase = "waiting for Kafka"
            cluster = Cluster(settings, topics_of("engine"))
            await join_cluster(service, cluster)
            self._presence = Presence(service, cluster, "engine")
            self._clock = self._presence.clock
            await self._presence.wait_for_clock()
            self._writer = Writer(cluster)
            service.spawn(self._writer.run())
            self._reporter = LaneReporter(self._writer, service.crash)
            self._phase = "loading the model"
            backend = backend_class(settings, card, self._reporter)
            await backend.start()
            try:
                version = await in_thread(lambda: model_version(settings, backend.load_options))
                of_adapters = await in_thread(lambda: adapter_versions(settings, version))
                backend.versions = dict([(None, version), *of_adapters.items()])
                await self._work(cluster, backend, names)
            finally:
                await backend.stop()

    def _why_not_ready(self) -> str | None:
        problem = self._why_clock_is_wrong() or self._phase or self._why_stuck()
        return problem or self._presence.heartbeat_problem()

    def _why_clock_is_wrong(self) -> str | None:
        return self._clock.problem if self._clock else None

    def _why_stuck(self) -> str | None:
        unwritten = self._writer.why_full() or self._writer.why_stuck([Topic.TOKENS])
        return self._why_clock_is_wrong() or unwritten or self._follower.why_stuck()

    async def _work(self, cluster: Cluster, backend: Backend, names: list[str]) -> None:
        service, settings, reporter, writer = self._service, self._settings, self._reporter, self._writer
        card = PublishedCard(cluster, writer, backend.card)
        model_hash = await card.publish()
        presence = self._presence
        presence.features = lambda: sorted(backend.features)
        lane = await presence.claim_lane()
        self._crash_reporter.prepare(presence.id)
        reporter.frames = FrameSender(writer, presence.id, settings.frame_interval)
        agent = Agent(presence.id, backend, reporter, cluster, service.spawn)
        request_reader = RequestReader(cluster, writer, presence)
        follower = self._follower = request_reader.follower
        # Start before the first heartbeat, so that no request for this engine has a lower offset.
        await follower.seek()
        reporter.unread.held = backend.prefixes
        cache_reporter = CacheReporter(presence.id, cluster, reporter.unread, lambda: follower.offset)
        presence.listeners += [cache_reporter.on_heartbeat, self._answer_crash]
        for work in (
            request_reader.read(agent.handle),
            request_reader.keep_reporting(),
            request_reader.sweep(),
            card.keep(),
            self._watch_progress(agent),
            cache_reporter.writer.run(),
            cache_reporter.run(),
        ):
            service.spawn(work)
        RUNNING.set_function(lambda: len(reporter.running))
        HELD.set_function(lambda: agent.scheduler.waiting)
        BACKLOG.set_function(lambda: writer.backlog)
        LAG.labels(Topic.REQUESTS, lane).set_function(lambda: follower.lag)
        facts = {
            "names": list(dict.fromkeys([*names, *backend.adapters])),
            "adapters": backend.adapters,
            "model_hash": model_hash,
            "model_version": backend.version_of(None),
            "adapter_versions": {name: backend.version_of(name) for name in backend.adapters},
            "backend": settings.engine,
            "engine_role": None if settings.role == "both" else settings.role,
            "capacity": settings.max_queue,
            "slots": backend.slots,
        }

        def load() -> dict[str, object]:
            return {
                "streams": len(reporter.running),
                "waiting": agent.scheduler.waiting,
                "queued": agent.scheduler.queued,
                "stuck": self._why_stuck(),
                "read_offset": request_reader.reported_offset,
            }

        await presence.start(lambda: facts | load())
        self._phase = None
        log.info("Engine is ready", extra={"fields": {"id": presence.id, "lane": lane, **facts}})
        try:
            await service.until_stopped()
            self._phase = "draining"
            presence.announce("draining")
            await service.drain(lambda: agent.busy)
        finally:
            # Unfinished streams move to other engines as soon as the pipeline sees that this one has left.
            agent.abandon_all()
            reporter.frames.close()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(writer.flush(), 2)
            await presence.leave()
            self._crash_reporter.withdraw()

    def _answer_crash(self, beat: Heartbeat) -> None:
        """Send a heartbeat when another engine crashes. Its streams move only to engines seen alive since."""
        if beat.role == "engine" and beat.state == "crashed" and self._phase is None:
            self._presence.announce()

    async def _watch_progress(self, agent: Agent) -> None:
        """Raise if the back end hangs. Count checks, not seconds, since this process may have been frozen."""
        timeout, checks = self._settings.progress_timeout, 10
        work_done = stuck = 0
        while stuck < checks:
            await asyncio.sleep(timeout / checks)
            # A back end that waits for Kafka is not at fault.
            await self._writer.wait_for_capacity()
            stuck = stuck + 1 if agent.scheduler.running and self._reporter.work_done == work_done else 0
            work_done = self._reporter.work_done
        raise RuntimeError(f"The back end has had work and made no progress for {timeout:g} s.")
