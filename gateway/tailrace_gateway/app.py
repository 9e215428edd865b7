"""Assembles a gateway's process, and runs it."""

import asyncio
import contextlib
import socket

from aiohttp import web

from tailrace_gateway.api.admin.activity import ActivityApi
from tailrace_gateway.api.admin.cancelling import CancellingApi
from tailrace_gateway.api.admin.common import Teams
from tailrace_gateway.api.admin.keys import KeysApi
from tailrace_gateway.api.admin.projects import ProjectsApi
from tailrace_gateway.api.admin.usage import UsageApi
from tailrace_gateway.api.idempotency import Idempotency
from tailrace_gateway.console import console_routes
from tailrace_gateway.console.cluster import ClusterView
from tailrace_gateway.console.inspector import Inspector
from tailrace_gateway.console.usage import UsageView
from tailrace_gateway.http.access import Access
from tailrace_gateway.http.middleware import RequestMiddleware
from tailrace_gateway.http.reference import reference_routes
from tailrace_gateway.http.routes import ApiRoutes
from tailrace_gateway.http.server import WebServer, open_port
from tailrace_gateway.http.websocket import ResponseSockets
from tailrace_gateway.limits.worker_group import ALONE, WorkerGroup
from tailrace_gateway.offload import shorten_gil_switch_interval
from tailrace_gateway.services import GatewayServices
from tailrace_gateway.sweeper import Sweeper
from tailrace_gateway.teams.audit import ReadLog
from tailrace_gateway.teams.refusals import Refusals
from tailrace_runtime.kafka.retention import retention_of
from tailrace_runtime.kafka.topics import HOUR_MS
from tailrace_runtime.service import tracing
from tailrace_runtime.service.lifecycle import Service
from tailrace_runtime.service.settings import GatewaySettings
from tailrace_schemas.records.heartbeats import OIDC


async def serve(
    service: Service,
    settings: GatewaySettings,
    worker_group: WorkerGroup = ALONE,
    listener: socket.socket | None = None,
) -> None:
    """Run one gateway worker. All workers of a gateway share the `worker_group` and the `listener`."""
    shorten_gil_switch_interval()
    tracing.start(service, "gateway")
    parts = GatewayServices(service, settings, worker_group=worker_group)
    keyring, database = parts.keyring, parts.database
    access, refusals = Access(settings, keyring, parts.directory), Refusals(database)
    middleware = RequestMiddleware(
        keyring, access, parts.readiness, refusals, ReadLog(database), settings.allowed_origins
    )
    server = WebServer(
        settings, keyring, parts.readiness, middleware, _routes(service, parts, settings, middleware)
    )
    service.spawn(refusals.run())
    if access.issuer:
        parts.presence.features = lambda: [OIDC]
        service.spawn(access.issuer.run())
    listener = listener or open_port(settings)
    (serving,) = worker_group.live_counters("serving", 1)
    # Worker 0 listens at once, so that `/health` answers while Kafka is down. Any other worker waits until it
    # can serve, and until some worker is serving, so that `/ready` cannot pass before worker 0 is ready.
    if listens_early := worker_group.number == 0 and not serving.total:
        await server.start(listener)
    try:
        await parts.join()
        if not listens_early:
            while worker_group.number and not serving.total:
                await asyncio.sleep(0.05)
            await server.start(listener)
        serving.add(1)
        if server.joint_metrics:
            await server.joint_metrics.start()
        backstop_ms = retention_of(parts.registry).backstop_ms
        usage_retention_ms = settings.metrics_retention_hours * HOUR_MS
        service.spawn(Sweeper(parts.file_store, parts.presence, backstop_ms, usage_retention_ms).run())
        await service.until_stopped()
        await server.stop_listening()
        await service.drain(lambda: server.is_busy)
        parts.starter.abandon_all()
        await parts.runs.stop()
    finally:
        await server.close()
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(refusals.flush(), 1)
    await parts.leave()


def _routes(
    service: Service, parts: GatewayServices, settings: GatewaySettings, middleware: RequestMiddleware
) -> list[web.RouteDef]:
    teams = Teams(parts.database, parts.keyring, parts.directory)
    admin_apis = (
        ProjectsApi(teams),
        KeysApi(teams),
        UsageApi(parts.database),
        ActivityApi(teams, parts.queue, parts.catalog),
        CancellingApi(parts.cluster, parts.database, parts.stored_streams),
    )
    operations = [*parts.operations(), *(operation for one in admin_apis for operation in one.operations())]
    api = ApiRoutes(
        settings,
        parts.input_guard,
        parts.starter,
        parts.stored_streams,
        Idempotency(parts.database, parts.stored_streams),
    )
    creator = parts.response_creator
    create = next(one for one in operations if one.handler == creator.create_response)
    sockets = ResponseSockets(
        settings, middleware, parts.input_guard, creator, parts.starter, create, service.stopping
    )
    shared_limits = parts.shared_limits if settings.shared_limits else None
    return [
        *(route for operation in operations for route in api.routes(operation)),
        sockets.route(),
        *reference_routes(operations, needs_key=lambda: not parts.keyring.open_to_all),
        *console_routes(
            ClusterView(parts.cluster, parts.presence, parts.catalog, parts.readiness),
            UsageView(
                parts.keyring,
                shared_limits,
                parts.queue,
                parts.roster,
                parts.file_store.is_set_up,
                parts.database,
            ),
            Inspector(parts.cluster, parts.presence, parts.catalog, parts.stored_streams, parts.database),
        ),
    ]
