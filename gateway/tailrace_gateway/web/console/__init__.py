"""The console: one page at `/`, and the routes under `/console/` that feed it."""

from aiohttp import web

from tailrace_gateway.streams.hub import Hub
from tailrace_gateway.web.answers import json_response
from tailrace_gateway.web.console.document import serve_page
from tailrace_gateway.web.console.inspector import Inspector
from tailrace_gateway.web.door import CALLER

_ROLES = ("engine", "pipeline", "gateway")
_SHOWN = {"id", "role", "state", "lanes", "streams", "names", "backend", "capacity"}


def console_routes(hub: Hub) -> list[web.RouteDef]:
    cluster, roster, catalog = hub.cluster, hub.roster, hub.catalog

    async def describe_cluster(request: web.Request) -> web.Response:
        beats = [beat for role in _ROLES for beat in sorted(roster.alive(role), key=lambda beat: beat.id)]
        response = json_response(
            {
                "key_name": request[CALLER].key_name,
                "hearing": roster.hearing,
                "lanes": cluster.lanes,
                "models": sorted(model.name for model in catalog.models()),
                "members": [beat.model_dump(include=_SHOWN) for beat in beats],
            }
        )
        response.headers["Cache-Control"] = "no-store"
        return response

    return [
        web.get("/", serve_page),
        web.get("/console/cluster", describe_cluster),
        web.get("/console/streams/{id}", Inspector(hub).inspect, allow_head=False),
    ]
