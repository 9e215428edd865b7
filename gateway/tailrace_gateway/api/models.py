"""`/v1/models`."""

import time
from typing import Any

from tailrace_gateway.api.common.operations import Inquiry, Operation, Outcome
from tailrace_gateway.types import ServedModel
from tailrace_schemas.api.models import ModelInfo, ModelList

# Clients demand a time of creation, and a model's files have none.
_STARTED = int(time.time())


async def list_models(inquiry: Inquiry) -> Outcome:
    """List the models that are served."""
    models = sorted(inquiry.hub.catalog.models(inquiry.caller.allowed_models), key=lambda model: model.name)
    page: dict[str, Any] = {"object": "list", "data": [_info(inquiry, model) for model in models]}
    if _from_anthropic(inquiry):
        first, last = (models[0].name, models[-1].name) if models else (None, None)
        page |= {"has_more": False, "first_id": first, "last_id": last}
    return page


async def retrieve_model(inquiry: Inquiry) -> Outcome:
    """Describe one model."""
    return _info(
        inquiry,
        await inquiry.hub.catalog.model(inquiry.path["model"], inquiry.caller.allowed_models, task=None),
    )


def _from_anthropic(inquiry: Inquiry) -> bool:
    return "anthropic-version" in inquiry.headers


def _info(inquiry: Inquiry, model: ServedModel) -> dict[str, Any]:
    info = {
        "id": model.name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "tailrace",
        "max_model_len": model.card.max_model_len,
        "task": model.card.task,
        "input_modalities": ["text", "image"] if model.sees_images else ["text"],
        "parent": model.parent,
    }
    if _from_anthropic(inquiry):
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
