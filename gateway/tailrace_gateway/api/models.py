"""`/v1/models`."""

import time
from typing import Any

from aiohttp import web

from tailrace_gateway.api.common.operations import Operation
from tailrace_gateway.api.common.wire import json_response
from tailrace_gateway.ports import CORE, ServedModel
from tailrace_schemas.api.models import ModelInfo, ModelList

# Clients demand a time of creation, and a model's files have none.
_STARTED = int(time.time())


async def list_models(request: web.Request) -> web.Response:
    """List the models that are served."""
    models = sorted(await request.app[CORE].models(), key=lambda model: model.name)
    page: dict[str, Any] = {"object": "list", "data": [_info(request, model) for model in models]}
    if _from_anthropic(request):
        first, last = (models[0].name, models[-1].name) if models else (None, None)
        page |= {"has_more": False, "first_id": first, "last_id": last}
    return json_response(page)


async def retrieve_model(request: web.Request) -> web.Response:
    """Describe one model."""
    return json_response(_info(request, await request.app[CORE].model(request.match_info["model"])))


def _from_anthropic(request: web.Request) -> bool:
    return "anthropic-version" in request.headers


def _info(request: web.Request, model: ServedModel) -> dict[str, Any]:
    info = {
        "id": model.name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "tailrace",
        "max_model_len": model.card.max_model_len,
    }
    if _from_anthropic(request):
        info |= {
            "type": "model",
            "display_name": model.name,
            "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(_STARTED)),
            "lifecycle": "active",
            "max_input_tokens": model.card.max_model_len - 1,
        }
    return info


OPERATIONS = [
    Operation("GET", "/v1/models", list_models, ModelList),
    # Model names hold slashes.
    Operation("GET", "/v1/models/{model:.+}", retrieve_model, ModelInfo),
]
