"""`/health`, `/ready` and `/metrics`, which every service has."""

import errno
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from tailrace_runtime.errors import UserError
from tailrace_runtime.service.settings import WorkerSettings

log = logging.getLogger("tailrace")


def readiness_handler(why_not_ready: Callable[[], str | None]) -> Handler:
    async def ready(_: web.Request) -> web.Response:
        if reason := why_not_ready():
            return web.json_response({"status": "not ready", "reason": reason}, status=503)
        return web.json_response({"status": "ready"})

    return ready


async def own_metrics() -> bytes:
    return generate_latest()


def status_routes(
    why_not_ready: Callable[[], str | None], exposition: Callable[[], Awaitable[bytes]] = own_metrics
) -> list[web.RouteDef]:
    async def health(_: web.Request) -> web.Response:
        return web.json_response({"status": "alive"})

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=await exposition(), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    return [
        web.get("/health", health),
        web.get("/ready", readiness_handler(why_not_ready)),
        web.get("/metrics", metrics),
    ]


def listen(host: str, port: int, flag: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=4096)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UserError(f"Port {port} on {host} is already in use; choose another with {flag}.") from None
        raise UserError(f"Cannot listen on {host}:{port}: {error.strerror}.") from None


@asynccontextmanager
async def serve_status(
    settings: WorkerSettings, why_not_ready: Callable[[], str | None]
) -> AsyncIterator[None]:
    listener = listen(settings.status_host, settings.status_port, "--status-port")
    app = web.Application()
    app.add_routes(status_routes(why_not_ready))
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    await web.SockSite(runner, listener).start()
    log.info("Status on http://%s:%d", *listener.getsockname()[:2])
    try:
        yield
    finally:
        await runner.cleanup()
