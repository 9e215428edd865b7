"""The console: one page at `/`, and the routes under `/console/` that supply its data."""

from aiohttp import web

from tailrace_gateway.console.cluster import ClusterView
from tailrace_gateway.console.document import serve_page
from tailrace_gateway.console.inspector import Inspector
from tailrace_gateway.console.usage import UsageView
from tailrace_gateway.http.answers import uncached_json
from tailrace_gateway.http.middleware import CALLER


def console_routes(cluster: ClusterView, usage: UsageView, inspector: Inspector) -> list[web.RouteDef]:
    async def describe_cluster(request: web.Request) -> web.Response:
        return uncached_json(cluster.describe(request[CALLER]))

    async def describe_usage(request: web.Request) -> web.Response:
        return uncached_json(usage.describe(request[CALLER].key_name))

    async def count_batch_lines(request: web.Request) -> web.Response:
        return uncached_json(
            await usage.count_lines(request[CALLER].key_name, request.query.getall("id", []))
        )

    return [
        web.get("/", serve_page),
        web.get("/console/cluster", describe_cluster),
        web.get("/console/usage", describe_usage),
        web.get("/console/batches", count_batch_lines),
        web.get("/console/streams/{id}", inspector.inspect, allow_head=False),
        web.get("/console/streams/{id}/deleted", inspector.was_deleted),
        web.post("/console/streams/{id}/cancel", inspector.cancel),
    ]
