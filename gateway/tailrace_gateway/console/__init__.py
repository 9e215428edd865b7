"""The console: one page at `/`, and the routes under `/console/` that supply its data.

The page is the plain files in `page/`, which the gateway joins on the first request.

- `GET cluster` gives `members`, `models`, `chat_models`, the number of `lanes`, the caller's `key_name` and
  `is_operator`, and the `problem` that `/ready` names. `hearing` is false while Kafka is out of reach, and
  `age_s` is the time since the gateway's own heartbeat came back.
- `GET usage` gives the caller's `limits`, its `running` streams, the `requests` and `tokens` that it has
  used and has left, and its `waiting` work by model.
- `GET batches?id=...` counts the `succeeded`, `errored`, `canceled` and `expired` lines of up to 100 batches.
- `GET streams/{id}` gives the JSON Lines that `report.py` describes, or a 409 for work that is still queued.
- `GET streams/{id}/deleted` gives `deleted`, which is true only for a stream of the caller's.
- `POST streams/{id}/cancel` answers 202, and cancels the stream unless it has ended.
"""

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
