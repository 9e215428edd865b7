"""The console: one page at `/`, and the routes under `/console/` that feed it."""

from aiohttp import web

from tailrace_gateway.streams.hub import Hub
from tailrace_gateway.web.answers import uncached_json
from tailrace_gateway.web.console.cluster import ClusterView
from tailrace_gateway.web.console.document import serve_page
from tailrace_gateway.web.console.inspector import Inspector
from tailrace_gateway.web.console.usage import usage_of
from tailrace_gateway.web.door import CALLER


def console_routes(hub: Hub) -> list[web.RouteDef]:
    cluster, inspector = ClusterView(hub), Inspector(hub)

    async def describe_cluster(request: web.Request) -> web.Response:
        return uncached_json(cluster.describe(request[CALLER]))

    async def describe_usage(request: web.Request) -> web.Response:
        return uncached_json(usage_of(hub, request[CALLER].key_name))

    return [
        web.get("/", serve_page),
        web.get("/console/cluster", describe_cluster),
        web.get("/console/usage", describe_usage),
        web.get("/console/streams/{id}", inspector.inspect, allow_head=False),
        web.get("/console/streams/{id}/deleted", inspector.was_deleted),
        web.post("/console/streams/{id}/cancel", inspector.cancel),
    ]
