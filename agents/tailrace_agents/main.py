"""An engine agent's process."""

import asyncio
import contextlib
import logging

from prometheus_client import Gauge

from tailrace_agents.agent import Agent
from tailrace_agents.backends import choose_backend
from tailrace_agents.backends.base import Backend
from tailrace_agents.frames import Frames
from tailrace_agents.model_files import load_card, served_names
from tailrace_agents.outlet import LaneOutlet
from tailrace_runtime.cards import publish_card
from tailrace_runtime.codec import BadRecord
from tailrace_runtime.instruments import BACKLOG, LAG
from tailrace_runtime.kafka.admin import open_cluster
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.dead_letters import set_aside
from tailrace_runtime.kafka.reader import Reader
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.kafka.writer import Writer
from tailrace_runtime.presence import Presence
from tailrace_runtime.service import Service
from tailrace_runtime.settings import EngineSettings
from tailrace_runtime.status import serve_status

log = logging.getLogger("tailrace.engine")
RUNNING = Gauge("tailrace_engine_choices", "Choices that run or wait in this engine.")


async def serve(service: Service, settings: EngineSettings) -> None:
    name, backend_class = choose_backend(settings)
    await Engine(service, settings.model_copy(update={"engine": name})).run(backend_class)


class Engine:
    def __init__(self, service: Service, settings: EngineSettings) -> None:
        self._service, self._settings = service, settings
        self._phase: str | None = "loading the model"

    async def run(self, backend_class: type[Backend]) -> None:
        service, settings = self._service, self._settings
        async with serve_status(settings, lambda: self._phase):
            card = await asyncio.to_thread(load_card, settings)
            names = await asyncio.to_thread(served_names, settings)
            self._phase = "waiting for Kafka"
            cluster = await open_cluster(settings, "engine")
            self._writer = Writer(cluster)
            service.spawn(self._writer.run())
            self._outlet = LaneOutlet(self._writer, service.crash)
            self._phase = "loading the model"
            backend = backend_class(settings, card, self._outlet)
            await backend.start()
            try:
                await self._work(cluster, backend, names)
            finally:
                await backend.stop()

    async def _work(self, cluster: Cluster, backend: Backend, names: list[str]) -> None:
        service, outlet, writer = self._service, self._outlet, self._writer
        model_hash = await publish_card(writer, backend.card)
        presence = Presence(service, cluster, "engine")
        lane = await presence.claim_lane()
        outlet.frames = Frames(writer, presence.id)
        agent = Agent(presence.id, backend, outlet, cluster, service.spawn)
        # Before the first beat, so that no request for this engine lies earlier.
        reader = Reader(cluster, Topic.REQUESTS, lane)
        reader.seek(await reader.end_offset())
        service.spawn(self._read(reader, agent, presence.id.encode()))
        service.spawn(self._watch_progress())
        RUNNING.set_function(lambda: len(outlet.running))
        BACKLOG.set_function(lambda: writer.backlog)
        LAG.labels(Topic.REQUESTS, lane).set_function(lambda: reader.lag)
        settings = self._settings
        facts = {
            "names": names,
            "model_hash": model_hash,
            "backend": settings.engine,
            "capacity": settings.max_queue,
            "features": sorted(backend.features),
        }
        await presence.start(lambda: {**facts, "streams": len(outlet.running)}, listen=False)
        self._phase = None
        log.info("Engine is ready", extra={"fields": {"id": presence.id, "lane": lane, **facts}})
        try:
            await service.until_stopped()
            self._phase = "draining"
            presence.announce("draining")
            await service.drain(lambda: agent.busy)
        finally:
            # Whatever still runs moves to other engines as soon as the pipeline hears that this one is gone.
            agent.abandon_all()
            outlet.frames.close()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(writer.flush(), 2)
            await presence.leave()

    async def _read(self, reader: Reader, agent: Agent, engine_id: bytes) -> None:
        with reader:
            while True:
                for message in await reader.fetch():
                    try:
                        if message.key in (engine_id, b""):
                            agent.handle(message)
                    except BadRecord as error:
                        set_aside(self._writer, Topic.REQUESTS, reader.lane, message, error)
                # The answers go out ahead of the next poll.
                await asyncio.sleep(0)

    async def _watch_progress(self) -> None:
        """Counts checks, not seconds, so that a process that was frozen does not blame its back end."""
        timeout, checks = self._settings.progress_timeout, 10
        work_done = stuck = 0
        while stuck < checks:
            await asyncio.sleep(timeout / checks)
            # A back end that waits for Kafka is not at fault.
            await self._writer.room()
            stuck = stuck + 1 if self._outlet.running and self._outlet.work_done == work_done else 0
            work_done = self._outlet.work_done
        raise RuntimeError(f"The back end has had work and made no progress for {timeout:g} s.")
