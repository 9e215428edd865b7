"""The console: one page at `/`, and the routes under `/console/` that feed it."""

from aiohttp import web

from tailrace_gateway.api.common.wire import json_response
from tailrace_gateway.models.catalog import Catalog
from tailrace_gateway.ports import CORE
from tailrace_gateway.web.console.document import serve_page
from tailrace_gateway.web.console.inspector import Inspector
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.roster import Roster

_ROLES = ("engine", "pipeline", "gateway")
_SHOWN = {"id", "role", "state", "lanes", "streams", "names", "backend", "capacity"}


def console_routes(cluster: Cluster, roster: Roster, catalog: Catalog) -> list[web.RouteDef]:
    async def describe_cluster(request: web.Request) -> web.Response:
        beats = [beat for role in _ROLES for beat in sorted(roster.alive(role), key=lambda beat: beat.id)]
        response = json_response(
            {
                "key_name": request.app[CORE].tenant(request),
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
        web.get("/console/streams/{id}", Inspector(cluster, catalog).inspect, allow_head=False),
    ]
