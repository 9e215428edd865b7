"""A gateway without its transports: all that it takes to start and follow streams."""

import asyncio
import contextlib
from functools import partial

from tailrace_gateway import instruments
from tailrace_gateway.admission.keys import Keyring
from tailrace_gateway.models.catalog import Catalog
from tailrace_gateway.models.routing import Router
from tailrace_gateway.streams.inbox import Inbox
from tailrace_gateway.streams.kept import KeptStreams
from tailrace_gateway.streams.losses import Losses
from tailrace_gateway.streams.readiness import Readiness
from tailrace_gateway.streams.results.deletions import Deletions
from tailrace_gateway.streams.results.store import Store
from tailrace_gateway.streams.starter import Streams
from tailrace_gateway.streams.wiring import Wiring
from tailrace_runtime.instruments import BACKLOG, LAG
from tailrace_runtime.kafka.admin import join_cluster
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.follower import Follower
from tailrace_runtime.kafka.topics import Topic, topics_of
from tailrace_runtime.kafka.writer import Writer
from tailrace_runtime.presence import Presence
from tailrace_runtime.service import Service
from tailrace_runtime.settings import GatewaySettings

LAST_WRITES_S = 2


class Hub:
    def __init__(self, service: Service, settings: GatewaySettings) -> None:
        self._service, self.settings = service, settings
        self.keyring = Keyring(settings)
        self.cluster = cluster = Cluster(settings, topics_of("gateway"))
        self._presence = presence = Presence(service, cluster, "gateway")
        self.roster = presence.roster
        writer, bulk_writer, router = Writer(cluster), Writer(cluster), Router()
        self._wiring = Wiring(settings, Inbox(writer), router, writer, bulk_writer)
        self._deletions = Deletions(cluster, writer, presence)
        self._store = Store(cluster, writer, self._deletions, self._wiring.start_wait_s)
        self._readiness: Readiness | None = None
        self.catalog = Catalog(settings, cluster, presence.roster, router)
        self.streams = Streams(service, self._wiring, presence, self.keyring)
        self.kept = KeptStreams(self._wiring, self._store, self.keyring)
        presence.listeners += [router.on_beat, self.catalog.on_beat, self._deletions.on_beat]
        presence.features = self._deletions.features

    @property
    def has_joined(self) -> bool:
        return self._readiness is not None

    def why_not_ready(self) -> str | None:
        return self._readiness.why_not() if self._readiness else "waiting for Kafka"

    async def join(self) -> None:
        service, wiring = self._service, self._wiring
        await join_cluster(service, self.cluster)
        self._deletions.enable()
        clean = Follower(self.cluster, Topic.CLEAN, await self._presence.claim_lane())
        await clean.seek()
        wiring.inbox.lane = clean.lane
        losses = Losses(self.cluster, wiring.inbox)
        clean.on_loss = losses.on_clean_lost
        for work in (
            wiring.writer.run(),
            wiring.bulk_writer.run(),
            wiring.inbox.run(clean),
            losses.watch_tokens(),
            self._store.run(),
            self._deletions.run(),
        ):
            service.spawn(work)
        await self._presence.start(lambda: {"streams": len(self.streams.flights)})
        self._readiness = Readiness(self.cluster, self._presence, self.catalog, wiring, clean)
        self._measure(clean)

    async def leave(self) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._wiring.writer.flush(), LAST_WRITES_S)
        await self._presence.leave()

    def _measure(self, clean: Follower) -> None:
        LAG.labels(Topic.CLEAN, clean.lane).set_function(lambda: clean.lag)
        BACKLOG.set_function(lambda: self._wiring.backlog)
        instruments.STREAMS.set_function(lambda: len(self.streams.flights))

        def count(role: str) -> int:
            return len(self.roster.alive(role))

        for role in ("gateway", "pipeline", "engine"):
            instruments.MEMBERS.labels(role).set_function(partial(count, role))
