"""The gateway's HTTP server."""

import logging
import socket
from importlib.metadata import version

import aiohttp_cors
from aiohttp import web

from tailrace_gateway import instruments
from tailrace_gateway.http.answers import json_response
from tailrace_gateway.http.joint_metrics import JointMetrics
from tailrace_gateway.http.middleware import RequestMiddleware
from tailrace_gateway.http.spans import span_middleware
from tailrace_gateway.limits.keys import Keyring
from tailrace_gateway.streams.readiness import Readiness
from tailrace_runtime.service import tracing
from tailrace_runtime.service.settings import GatewaySettings
from tailrace_runtime.service.status import listen, own_metrics, readiness_handler, status_routes

log = logging.getLogger("tailrace.gateway")


class WebServer:
    def __init__(
        self,
        settings: GatewaySettings,
        keyring: Keyring,
        readiness: Readiness,
        middleware: RequestMiddleware,
        routes: list[web.RouteDef],
    ) -> None:
        """Serve the given routes, plus those for status and metrics."""
        self._settings, self._keyring, self._readiness = settings, keyring, readiness
        folder = keyring.pools.worker_group.folder
        self.joint_metrics = JointMetrics(folder) if folder else None
        self._middleware = middleware
        self._runner = web.AppRunner(
            self._app(routes), access_log=None, handler_cancellation=True, shutdown_timeout=0.5
        )
        instruments.READY.set_function(lambda: self._why_not_ready() is None)

    @property
    def is_busy(self) -> bool:
        return self._middleware.open_requests > 0

    async def start(self, listener: socket.socket) -> None:
        await self._runner.setup()
        await web.SockSite(self._runner, listener, backlog=4096).start()
        log.info("Gateway on http://%s:%d", *listener.getsockname()[:2])
        if self._keyring.open_to_all and self._settings.host not in ("127.0.0.1", "::1", "localhost"):
            log.warning("No API key is set, so anyone who reaches this port can use it")

    async def stop_listening(self) -> None:
        """Stop accepting connections. Requests on open connections are still answered."""
        self._middleware.closing = True
        for site in self._runner.sites:
            await site.stop()

    async def close(self) -> None:
        await self._runner.cleanup()

    def _why_not_ready(self) -> str | None:
        return "draining" if self._middleware.closing else self._readiness.why_not_ready()

    def _why_unavailable(self) -> str | None:
        return "draining" if self._middleware.closing else self._readiness.why_unavailable()

    def _app(self, routes: list[web.RouteDef]) -> web.Application:
        spans = [span_middleware] if tracing.is_on() else []
        app = web.Application(middlewares=[*spans, self._middleware.middleware])
        app.on_response_prepare.append(self._middleware.on_prepare)
        app.add_routes(routes)
        exposition = self.joint_metrics.exposition if self.joint_metrics else own_metrics
        app.add_routes(status_routes(self._why_not_ready, exposition))
        app.router.add_get("/available", readiness_handler(self._why_unavailable))
        app.add_routes(self._probe_routes())
        if self._settings.allowed_origins:
            _allow_browsers(app, self._settings.allowed_origins)
        return app

    def _probe_routes(self) -> list[web.RouteDef]:
        """Return status routes for compatibility with tools that probe vLLM's server."""
        release = version("tailrace")

        async def show_version(_: web.Request) -> web.Response:
            return json_response({"version": release})

        async def show_load(_: web.Request) -> web.Response:
            return json_response({"server_load": self._keyring.pools.streams.held})

        ping = readiness_handler(self._why_not_ready)
        pings = [web.get("/ping", ping), web.post("/ping", ping)]
        return [web.get("/version", show_version), web.get("/load", show_load), *pings]


def open_port(settings: GatewaySettings) -> socket.socket:
    listener = listen(settings.host, settings.port, "--port")
    # Connections inherit these options, and so close if the client vanishes or never reads its last bytes.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        timeout_ms = min(int(settings.stall_timeout * 1000), (1 << 31) - 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, timeout_ms)
    return listener


def _allow_browsers(app: web.Application, origins: list[str]) -> None:
    """Enable CORS. Call this after adding `on_prepare`, since CORS exposes only the headers set before it."""
    allowed = aiohttp_cors.ResourceOptions(allow_headers="*", expose_headers="*", max_age=600)
    cors = aiohttp_cors.setup(app, defaults=dict.fromkeys(origins, allowed))
    for route in list(app.router.routes()):
        cors.add(route)
