"""`/v1/embeddings`."""

from tailrace_gateway.api.common.errors import invalid
from tailrace_gateway.api.common.operations import JsonBody
from tailrace_gateway.api.common.sampling import is_token_ids
from tailrace_gateway.api.pooling.generation import pooling_generation, read_prompts
from tailrace_gateway.routing.catalog import ModelCatalog
from tailrace_gateway.types import Caller, GenerationRequest, ServedModel
from tailrace_schemas.api.pooling import EmbeddingRequest
from tailrace_schemas.records.job import Pooling


class EmbeddingRequests:
    def __init__(self, catalog: ModelCatalog) -> None:
        self._catalog = catalog

    async def create_embeddings(self, body: JsonBody, caller: Caller) -> GenerationRequest:
        """Turn texts into vectors."""
        asked = await body.parse(EmbeddingRequest)
        model = await self._catalog.model(
            asked.model, caller.allowed_models, "embed", has_token_ids=is_token_ids(body.fields.get("input"))
        )
        pooling = Pooling(dimensions=_dimensions(asked, model))
        prompts = await read_prompts(asked, model, caller)
        generation = pooling_generation("embeddings", "embd-", asked, model, prompts, pooling)
        generation.weight += body.weight
        if asked.encoding_format == "base64":
            generation.view["base64"] = True
        return generation


def _dimensions(asked: EmbeddingRequest, model: ServedModel) -> int | None:
    pooler, wanted = model.card.pooler, asked.dimensions
    assert pooler
    if wanted is None or wanted == pooler.size:
        return None
    if pooler.dimensions is None:
        raise invalid(
            "dimensions", f"This model's embeddings have {pooler.size} dimensions, and cannot be cut."
        )
    if wanted not in (pooler.dimensions or range(pooler.size)):
        possible = ", ".join(map(str, pooler.dimensions)) or f"at most {pooler.size}"
        raise invalid("dimensions", f"For this model, `dimensions` must be {possible}.")
    return wanted
