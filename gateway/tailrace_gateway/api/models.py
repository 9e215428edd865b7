"""`/v1/models`."""

import time
from typing import Any

from tailrace_gateway.api.common.operations import ApiRequest, Operation, Outcome
from tailrace_gateway.api.common.wire import page, rfc_3339
from tailrace_gateway.routing.catalog import ModelCatalog
from tailrace_gateway.types import ServedModel
from tailrace_schemas.api.models import ModelInfo, ModelList

# Clients require a creation time and a model's files have none, so the gateway's start time is used.
_STARTED = int(time.time())


class ModelsApi:
    def __init__(self, catalog: ModelCatalog) -> None:
        self._catalog = catalog

    def operations(self) -> list[Operation]:
        return [
            Operation("GET", "/v1/models", self.list_models, ModelList),
            # Model names may contain slashes.
            Operation("GET", "/v1/models/{model:.+}", self.retrieve_model, ModelInfo),
        ]

    async def list_models(self, request: ApiRequest) -> Outcome:
        """List the models that are served."""
        models = sorted(
            self._catalog.models(request.caller.allowed_models), key=lambda model: model.asked_name
        )
        data = [_info(request, model) for model in models]
        return {"object": "list", **(page(data, False) if _from_anthropic(request) else {"data": data})}

    async def retrieve_model(self, request: ApiRequest) -> Outcome:
        """Describe one model."""
        model = await self._catalog.model(request.path["model"], request.caller.allowed_models, task=None)
        return _info(request, model)


def _from_anthropic(request: ApiRequest) -> bool:
    return "anthropic-version" in request.headers


def _info(request: ApiRequest, model: ServedModel) -> dict[str, Any]:
    info = {
        "id": model.asked_name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "tailrace",
        "max_model_len": model.card.max_model_len,
        "task": model.card.task,
        "input_modalities": ["text", "image"] if model.sees_images else ["text"],
        "parent": model.parent,
    }
    if _from_anthropic(request):
        info |= {
            "type": "model",
            "display_name": model.asked_name,
            "created_at": rfc_3339(_STARTED),
            "lifecycle": "active",
            "max_input_tokens": model.card.max_model_len - 1,
        }
    return info
