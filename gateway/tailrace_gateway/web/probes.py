"""The routes that tools made for vLLM's server probe."""

from collections.abc import Callable
from importlib.metadata import version

from aiohttp import web

from tailrace_gateway.streams.hub import Hub
from tailrace_gateway.web.answers import json_response
from tailrace_runtime.status import readiness_handler


def probe_routes(hub: Hub, why_not_ready: Callable[[], str | None]) -> list[web.RouteDef]:
    release = version("tailrace")

    async def show_version(_: web.Request) -> web.Response:
        return json_response({"version": release})

    async def show_load(_: web.Request) -> web.Response:
        return json_response({"server_load": hub.keyring.pools.streams.held})

    ping = readiness_handler(why_not_ready)
    return [
        web.get("/version", show_version),
        web.get("/load", show_load),
        web.get("/ping", ping),
        web.post("/ping", ping),
    ]
