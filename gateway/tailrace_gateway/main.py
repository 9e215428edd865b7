"""A gateway's process."""

import asyncio
import contextlib
import logging
import socket
from functools import partial

from aiohttp import web

from tailrace_gateway import instruments
from tailrace_gateway.admission.keys import Keyring
from tailrace_gateway.api import ROUTES
from tailrace_gateway.core import GatewayCore
from tailrace_gateway.models.catalog import Catalog
from tailrace_gateway.models.routing import Router
from tailrace_gateway.ports import CORE
from tailrace_gateway.streams.flight import Shared, start_wait
from tailrace_gateway.streams.inbox import Inbox
from tailrace_gateway.streams.losses import Losses
from tailrace_gateway.streams.readiness import Readiness
from tailrace_gateway.streams.results.deletions import Deletions
from tailrace_gateway.streams.results.store import Store
from tailrace_gateway.web.bodies import Bodies
from tailrace_gateway.web.console import console_routes
from tailrace_gateway.web.door import Door
from tailrace_runtime.errors import UserError
from tailrace_runtime.instruments import BACKLOG, LAG
from tailrace_runtime.kafka.admin import join_cluster
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.follower import Follower
from tailrace_runtime.kafka.topics import Topic, topics_of
from tailrace_runtime.kafka.writer import Writer
from tailrace_runtime.presence import Presence
from tailrace_runtime.service import Service
from tailrace_runtime.settings import GatewaySettings
from tailrace_runtime.status import listen, status_routes

log = logging.getLogger("tailrace.gateway")


async def serve(service: Service, settings: GatewaySettings) -> None:
    if settings.request_timeout >= settings.retention_hours * 3600:
        raise UserError(
            "--request-timeout must be shorter than --retention-hours, or streams could not recover."
        )
    await Gateway(service, settings).run()


class Gateway:
    def __init__(self, service: Service, settings: GatewaySettings) -> None:
        self._service, self._settings = service, settings
        self._keyring, bodies = Keyring(settings), Bodies(settings.max_body_bytes)
        self._door = Door(settings, self._keyring, bodies)
        self._cluster = cluster = Cluster(settings, topics_of("gateway"))
        self._presence = presence = Presence(service, cluster, "gateway")
        writer, bulk_writer, router = Writer(cluster), Writer(cluster), Router()
        self._shared = Shared(settings, Inbox(writer), router, writer, bulk_writer)
        self._catalog = Catalog(settings, cluster, presence.roster, router)
        self._deletions = Deletions(cluster, writer, presence)
        self._store = Store(cluster, writer, self._deletions, start_wait(settings))
        self._readiness: Readiness | None = None
        self._core = GatewayCore(service, self._shared, presence, self._catalog, self._store, bodies)
        presence.listeners += [router.on_beat, self._catalog.on_beat, self._deletions.on_beat]
        presence.features = self._deletions.features

    async def run(self) -> None:
        settings, service = self._settings, self._service
        runner = web.AppRunner(self._app(), access_log=None, handler_cancellation=True, shutdown_timeout=0.5)
        await runner.setup()
        site = web.SockSite(runner, listener := self._listen(), backlog=4096)
        await site.start()
        log.info("Gateway on http://%s:%d", *listener.getsockname()[:2])
        if self._keyring.open_to_all and settings.host not in ("127.0.0.1", "::1", "localhost"):
            log.warning("No API key is set, so anyone who reaches this port can use it")
        try:
            await self._join()
            await service.until_stopped()
            self._door.closing = True
            await site.stop()
            await service.drain(lambda: self._door.open_requests > 0)
            self._core.abandon_all()
        finally:
            await runner.cleanup()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._shared.writer.flush(), 2)
        await self._presence.leave()

    def why_not_ready(self) -> str | None:
        if self._door.closing:
            return "draining"
        return self._readiness.why_not() if self._readiness else "waiting for Kafka"

    def _app(self) -> web.Application:
        app = web.Application(middlewares=[self._door.middleware])
        app.on_response_prepare.append(self._door.on_prepare)
        app[CORE] = self._core
        app.add_routes([*ROUTES, *status_routes(self.why_not_ready)])
        app.add_routes(console_routes(self._cluster, self._presence.roster, self._catalog))
        return app

    def _listen(self) -> socket.socket:
        listener = listen(self._settings.host, self._settings.port, "--port")
        # Connections inherit these. They end those whose client has vanished, or never reads its last bytes.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            timeout_ms = min(int(self._settings.stall_timeout * 1000), (1 << 31) - 1)
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, timeout_ms)
        return listener

    async def _join(self) -> None:
        service, shared, roster = self._service, self._shared, self._presence.roster
        await join_cluster(service, self._cluster)
        self._deletions.enable()
        clean = Follower(self._cluster, Topic.CLEAN, await self._presence.claim_lane())
        await clean.seek()
        shared.inbox.lane = clean.lane
        losses = Losses(self._cluster, shared.inbox)
        clean.on_loss = losses.on_clean_lost
        for work in (
            shared.writer.run(),
            shared.bulk_writer.run(),
            shared.inbox.run(clean),
            losses.watch_tokens(),
            self._store.run(),
            self._deletions.run(),
        ):
            service.spawn(work)
        await self._presence.start(lambda: {"streams": len(self._core.flights)})
        self._readiness = Readiness(self._cluster, self._presence, self._catalog, shared, clean)
        self._door.joined = True
        LAG.labels(Topic.CLEAN, clean.lane).set_function(lambda: clean.lag)
        BACKLOG.set_function(lambda: shared.backlog)
        instruments.STREAMS.set_function(lambda: len(self._core.flights))
        instruments.READY.set_function(lambda: self.why_not_ready() is None)

        def count(role: str) -> int:
            return len(roster.alive(role))

        for role in ("gateway", "pipeline", "engine"):
            instruments.MEMBERS.labels(role).set_function(partial(count, role))
