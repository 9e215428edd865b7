"""The console: one page at `/`, and the routes under `/console/` that feed it."""

from typing import Any

from aiohttp import web

from tailrace_gateway.streams.hub import Hub
from tailrace_gateway.web.answers import json_response
from tailrace_gateway.web.console.document import serve_page
from tailrace_gateway.web.console.inspector import Inspector
from tailrace_gateway.web.console.usage import usage_of
from tailrace_gateway.web.door import CALLER
from tailrace_schemas.heartbeats import Heartbeat

_ROLES = ("engine", "pipeline", "gateway", "dispatcher")
_SHOWN = {"id", "role", "state", "lanes", "streams", "names", "backend", "capacity"}


def console_routes(hub: Hub) -> list[web.RouteDef]:
    cluster, roster, catalog = hub.cluster, hub.roster, hub.catalog

    async def describe_cluster(request: web.Request) -> web.Response:
        beats = [beat for role in _ROLES for beat in sorted(roster.alive(role), key=lambda beat: beat.id)]
        caller = request[CALLER]
        models = catalog.models(caller.allowed_models)
        response = json_response(
            {
                "key_name": caller.key_name,
                "hearing": roster.hearing,
                "lanes": cluster.lanes,
                "models": sorted(model.name for model in models),
                "chat_models": {model.name: model.sees_images for model in models if not model.card.pooler},
                "members": [_shown(beat, caller.allowed_models) for beat in beats],
            }
        )
        response.headers["Cache-Control"] = "no-store"
        return response

    async def describe_usage(request: web.Request) -> web.Response:
        response = json_response(usage_of(hub, request[CALLER].key_name))
        response.headers["Cache-Control"] = "no-store"
        return response

    return [
        web.get("/", serve_page),
        web.get("/console/cluster", describe_cluster),
        web.get("/console/usage", describe_usage),
        web.get("/console/streams/{id}", Inspector(hub).inspect, allow_head=False),
    ]


def _shown(beat: Heartbeat, allowed_models: list[str] | None) -> dict[str, Any]:
    names = [name for name in beat.names if allowed_models is None or name in allowed_models]
    return beat.model_dump(include=_SHOWN) | {"names": names}
