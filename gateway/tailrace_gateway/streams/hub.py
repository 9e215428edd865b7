"""A gateway without its transports: all that it takes to start and follow streams."""

import asyncio
import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from tailrace_gateway import instruments
from tailrace_gateway.admission.keys import Keyring
from tailrace_gateway.admission.reloading import KeysWatch
from tailrace_gateway.admission.sharing import SharedLimits
from tailrace_gateway.crew import ALONE, Crew
from tailrace_gateway.models.caches import Caches
from tailrace_gateway.models.catalog import Catalog
from tailrace_gateway.models.loads import Loads
from tailrace_gateway.models.routing import Router
from tailrace_gateway.storage.objects import Storage
from tailrace_gateway.streams.inbox import Inbox
from tailrace_gateway.streams.kept import KeptStreams
from tailrace_gateway.streams.losses import Losses
from tailrace_gateway.streams.queue import Queue
from tailrace_gateway.streams.readiness import Readiness
from tailrace_gateway.streams.results.deletions import Deletions
from tailrace_gateway.streams.results.store import Store
from tailrace_gateway.streams.starter import Streams
from tailrace_gateway.streams.wiring import Wiring
from tailrace_runtime.instruments import BACKLOG, LAG
from tailrace_runtime.kafka.admin import join_cluster
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.creation import keep_using_broker_time
from tailrace_runtime.kafka.follower import Follower
from tailrace_runtime.kafka.topics import Topic, topics_of
from tailrace_runtime.kafka.writer import Writer
from tailrace_runtime.presence import Presence
from tailrace_runtime.service import Service
from tailrace_runtime.settings import StreamSettings

LAST_WRITES_S = 2


class Hub:
    def __init__(
        self,
        service: Service,
        settings: StreamSettings,
        role: Literal["gateway", "dispatcher"] = "gateway",
        crew: Crew = ALONE,
    ) -> None:
        self._service, self.settings = service, settings
        is_dispatcher = role == "dispatcher"
        self._keys_watch = KeysWatch(settings.api_keys_file)
        self.keyring = Keyring(settings, crew)
        self.cluster = cluster = Cluster(settings, topics_of(role))
        self.presence = presence = Presence(service, cluster, role)
        presence.group = crew.name
        self.roster = presence.roster
        writer, bulk_writer, loads = Writer(cluster), Writer(cluster), Loads(for_queued_work=is_dispatcher)
        self.wiring = Wiring(settings, Inbox(writer), loads, writer, bulk_writer)
        self.deletions = Deletions(cluster, writer, presence)
        self._store = Store(cluster, writer, self.deletions, self.wiring.start_wait_s)
        self._readiness: Readiness | None = None
        # A dispatcher's work waits in the queue instead.
        self.catalog = Catalog(
            settings, cluster, presence.roster, 0 if is_dispatcher else settings.engine_wait
        )
        self.queue = Queue(cluster, self.wiring, presence.roster)
        self.storage = Storage(settings.files_url)
        self.shared_limits = SharedLimits(self.keyring, presence)
        # More fields for its heartbeats.
        self.describe: Callable[[], dict[str, Any]] = dict
        self._caches = Caches(cluster, presence.roster)
        router = Router(settings.routing, loads, self._caches, presence.place)
        self.streams = Streams(service, self.wiring, presence, self.keyring, router)
        self.kept = KeptStreams(self.wiring, self._store, self.keyring, self.queue)
        presence.listeners += [loads.on_beat, self.catalog.on_beat]
        if settings.shared_limits:
            presence.listeners.append(self.shared_limits.on_beat)

    def why_no_requests(self) -> str | None:
        """Say why it takes no request at all."""
        return self.presence.clock.problem or (None if self._readiness else "waiting for Kafka")

    def why_not_ready(self) -> str | None:
        return self._readiness.why_not() if self._readiness else self.why_no_requests()

    def why_unavailable(self) -> str | None:
        return self._readiness.why_unavailable() if self._readiness else self.why_no_requests()

    async def join(self) -> None:
        service, wiring = self._service, self.wiring
        await join_cluster(service, self.cluster)
        clean = Follower(self.cluster, Topic.CLEAN, await self.presence.claim_lane())
        await clean.seek()
        await self._caches.join()
        await self.deletions.join()
        wiring.inbox.lane = clean.lane
        losses = Losses(self.cluster, wiring.inbox)
        clean.on_loss = losses.on_clean_lost
        for work in (
            wiring.writer.run(),
            wiring.bulk_writer.run(),
            wiring.inbox.run(clean),
            losses.watch_tokens(),
            self._caches.run(),
            self._store.run(),
            self.deletions.follow(),
            self.deletions.keep_up(),
            self.streams.meter(),
            keep_using_broker_time(self.cluster),
            self._keys_watch.run(self.keyring),
        ):
            service.spawn(work)
        await self.presence.start(self._describe)
        self._readiness = Readiness(self.cluster, self.presence, self.catalog, wiring, clean)
        self._measure(clean)

    async def leave(self) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.wiring.writer.flush(), LAST_WRITES_S)
        await self.presence.leave()

    def _describe(self) -> dict[str, Any]:
        keys = self.shared_limits.report() if self.settings.shared_limits else {}
        return {"streams": len(self.streams.flights), "keys": keys, **self.describe()}

    def _measure(self, clean: Follower) -> None:
        LAG.labels(Topic.CLEAN, clean.lane).set_function(lambda: clean.lag)
        BACKLOG.set_function(lambda: self.wiring.backlog)
        instruments.STREAMS.set_function(lambda: len(self.streams.flights))

        def count(role: str) -> int:
            return len(self.roster.alive(role))

        for role in ("gateway", "pipeline", "engine", "dispatcher"):
            instruments.MEMBERS.labels(role).set_function(partial(count, role))
