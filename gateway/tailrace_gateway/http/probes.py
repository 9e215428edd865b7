"""Status routes for compatibility with tools that probe vLLM's server."""

from collections.abc import Callable
from importlib.metadata import version

from aiohttp import web

from tailrace_gateway.http.answers import json_response
from tailrace_gateway.limits.pools import Pool
from tailrace_runtime.service.status import readiness_handler


def probe_routes(streams: Pool, why_not_ready: Callable[[], str | None]) -> list[web.RouteDef]:
    release = version("tailrace")

    async def show_version(_: web.Request) -> web.Response:
        return json_response({"version": release})

    async def show_load(_: web.Request) -> web.Response:
        return json_response({"server_load": streams.held})

    ping = readiness_handler(why_not_ready)
    return [
        web.get("/version", show_version),
        web.get("/load", show_load),
        web.get("/ping", ping),
        web.post("/ping", ping),
    ]
